"""The command that chooses which target images to label."""

import argparse
from pathlib import Path

from ltc_scale.cli.models import add_device, add_model, admit_methods
from ltc_scale.cli.output import add_overwrite, csv_like, output_file
from ltc_scale.errors import UserError

MAX_COUNT = 10_000
SUGGESTIONS = csv_like(r"path\tguess\tlabel", r"[^\t]*\t[^\t]*\t")


def suggest_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--count", metavar="N", type=int, help="how many images (default: three for each class)")
    parser.add_argument("--out", metavar="FILE.csv", type=Path, required=True, help="where to write")
    add_overwrite(parser)
    parser.add_argument("--random", action="store_true", help="a fair sample, as `evaluate --labels` needs")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="of the fair sample (default: 0)")
    parser.add_argument("--shards", metavar="DIR", type=Path, help="default: those that the run was trained on")
    add_device(parser)


def suggest(arguments: argparse.Namespace) -> None:
    """List the target images whose labels would help most, as CSV: path,guess,label."""
    from ltc_scale.data.task import open_manifest
    from ltc_scale.runs.folder import find_model, find_shards

    if arguments.count is not None and not 1 <= arguments.count <= MAX_COUNT:
        raise UserError(f"--count is {arguments.count}. Give a number from 1 to {MAX_COUNT:,}.")
    if arguments.seed < 0:
        raise UserError(f"--seed is {arguments.seed}. Give a number from 0.")
    admit_methods(arguments)
    folder, shards = find_model(arguments.model), arguments.shards or find_shards(arguments.model, "--shards DIR")
    manifest = open_manifest(shards)
    _refuse_to_lose_labels(arguments.out)
    with output_file(arguments.out, SUGGESTIONS, arguments.overwrite) as out:
        from ltc_scale.inference.model import load_model
        from ltc_scale.inference.suggestion import suggestions

        model = load_model(folder, device=arguments.device)
        count = arguments.count or min(MAX_COUNT, 3 * len(model.classes))
        lines = suggestions(model, shards, manifest, count, arguments.seed if arguments.random else None)
        out.writelines(lines)
        _refuse_to_lose_labels(arguments.out)  # The user may have saved it meanwhile.
    use = "`ltc-scale evaluate --labels`" if arguments.random else "`ltc-scale train` as data.target_labels"
    print(
        f"Wrote {len(lines) - 1:,} of the target's images to {arguments.out}. Fill in its `label` column, and "
        f"give it to {use}."
    )


def _refuse_to_lose_labels(path: Path) -> None:
    """Not even with --overwrite: labels cost a person's time."""
    from ltc_scale.data.sharding.sources.tables.columns import NotATableError
    from ltc_scale.data.sharding.sources.tables.spreadsheet import csv_rows

    try:
        has_labels = path.is_file() and any(row["label"] for _, row in csv_rows(path, required=("label",)))
    except NotATableError:
        return
    except UserError as error:
        raise UserError(f"{path} may hold labels, and is never replaced then. Give another --out. {error}") from None
    if has_labels:
        raise UserError(f"{path} has labels filled in, and is never replaced. Give another --out.")
