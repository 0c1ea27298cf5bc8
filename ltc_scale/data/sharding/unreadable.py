"""Files that could not be read: their list, and the limit on their share."""

from pathlib import Path

from ltc_scale.data.sharding.splits import SplitWriter
from ltc_scale.data.unreadable_share import describe_share, limit_share
from ltc_scale.errors import UserError
from ltc_scale.storage import write_whole

LIST_FILE = "unreadable.txt"
SHOWN = 10


def account_for_unreadable(out: Path, writers: dict[tuple[str, str], SplitWriter], max_percent: float) -> list[str]:
    """List them in `out` and return the note about them, if any; too many are an error."""
    lines = sorted(
        f"{path}: {reason}" for writer in writers.values() for tar in writer.tars for path, reason in tar.unreadable
    )
    if not lines:
        (out / LIST_FILE).unlink(missing_ok=True)
        return []
    write_whole(out / LIST_FILE, "".join(f"{line}\n" for line in lines).encode())
    total = sum(len(writer.samples) for writer in writers.values())
    share = describe_share(len(lines), total)
    listing = "".join(f"\n  {line}" for line in lines[:SHOWN]) + f"\n  The whole list is in {out / LIST_FILE}."
    for (domain, split), writer in writers.items():
        if not any(len(rows) for rows in writer.rows):
            raise UserError(
                f"No {split} image of '{domain}' can be read. Mend or remove them. Unreadable are {share}:{listing}"
            )
    limit_share(len(lines), total, max_percent, listing)
    return [f"Left out as unreadable, {share}:{listing}"]
