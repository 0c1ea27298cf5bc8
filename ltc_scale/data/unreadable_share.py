"""How many files may be unreadable, alike in `shard` and `predict`."""

from ltc_scale.errors import UserError


def describe_share(unreadable: int, total: int) -> str:
    return f"{unreadable:,} of {total:,} files ({100 * unreadable / total:.3g}%)"


def limit_share(unreadable: int, total: int, max_percent: float, listing: str) -> None:
    if 100 * unreadable > max_percent * total:
        raise UserError(
            f"{describe_share(unreadable, total)} cannot be read, over the limit of {max_percent:g}%. Mend or remove "
            f"them, or run again with --max-unreadable {-(-100 * unreadable // total)} to leave them out:{listing}"
        )
