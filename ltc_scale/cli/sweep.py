"""Train targets × seeds × settings, and write their table. The same command again resumes the sweep."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from ltc_scale.errors import UserError

if TYPE_CHECKING:
    from ltc_scale.sweep.definition import Sweep

MAX_JOBS = 1000


def sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a sweep file, a shipped sweep such as table7_pacs, or what `train` takes")
    add("overrides", nargs="*", metavar="key=value", help="settings for all runs; a row's own settings win")
    add("--targets", metavar="A,B", type=names, help="default: the file's, or else every domain with labels")
    add("--seeds", metavar="0,1", type=numbers, help="default: the file's, or else 0,1,2")
    add("--vary", metavar="KEY=A,B", action="append", default=[], help="repeat each row for these values; may repeat")
    add("--base", metavar="FILE_OR_PRESET", help="the configuration to build on, in place of the file's")
    add("--out", metavar="DIR", type=Path, help="the folder for runs and tables (default: runs/sweeps/NAME)")
    add("--jobs", metavar="N", type=int, help="runs at a time (default: 1 on each GPU; under SLURM, no limit)")
    add("--gpus", metavar="0,1", type=names, default=[], help="spread local runs over these GPUs, one GPU a run")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--slurm", action="store_true", help="submit the runs as a SLURM array, and return")
    mode("--dry-run", action="store_true", help="check and list the runs, and write nothing")
    mode("--table-only", action="store_true", help="write the table of what has finished, and train nothing")
    add("--sbatch", metavar="FLAGS", type=shlex.split, default=[], help="as in --sbatch='--gpus-per-node=1 --time=60'")
    add("--script", metavar="FILE", type=Path, default="launch/train.sbatch", help="for sbatch (default: %(default)s)")


def sweep(arguments: argparse.Namespace) -> None:
    """Train targets × seeds × settings, and write their table. The same command again resumes the sweep."""
    from ltc_scale.sweep.launching import submit, train_locally
    from ltc_scale.sweep.plan import adopt, locked, plan_runs, write_configs
    from ltc_scale.sweep.table import summarise

    if arguments.jobs is not None and not 1 <= arguments.jobs <= MAX_JOBS:
        raise UserError(f"--jobs is {arguments.jobs}. Give a number from 1 to {MAX_JOBS:,}.")
    if arguments.slurm and arguments.gpus:
        raise UserError("--gpus is for local runs. With --slurm, write --sbatch=--gpus-per-node=N.")
    if arguments.sbatch and not (arguments.slurm or arguments.dry_run or arguments.table_only):
        raise UserError("--sbatch is given, but the runs would train on this machine. Add --slurm.")
    name = Path((arguments.config or "sweep").removeprefix("configs/").replace("paper/", "paper_")).stem
    sweep, out = _sweep(arguments), arguments.out or Path("runs", "sweeps", name)
    runs = plan_runs(sweep, arguments.overrides, out)
    # Seed by seed, so that a sweep cut short has a value in every cell.
    pending = sorted((each for each in runs if not each.result()), key=lambda each: sweep.seeds.index(each.seed))
    if arguments.dry_run:
        print(*(each.folder for each in pending), f"{len(pending)} of {len(runs)} runs are still to train.", sep="\n")
        return
    adopt(out)
    failed = []
    if pending and not arguments.table_only:
        with locked(out):
            write_configs(pending)
            if arguments.slurm:
                submit(pending, out, arguments.script, arguments.sbatch, arguments.jobs, _words(arguments, out))
                return
            failed = train_locally(pending, arguments.jobs or 1, arguments.gpus)
    summarise(sweep.title or name, runs, out)
    if failed:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed: see {failed[0].log}. The same command retries them."
        )


def _sweep(arguments: argparse.Namespace) -> "Sweep":
    from ltc_scale.sweep.definition import Sweep, read_sweep

    sweep = read_sweep(arguments.config) if arguments.config else Sweep()
    for key, _, values in (text.partition("=") for text in arguments.vary):
        if not values:
            raise UserError(f"--vary {key} has no values. Write it as --vary method.graph=true,false.")
        for row in sweep.rows:
            row.vary[key] = values.split(",")
    given = {key: value for key in ("targets", "seeds", "base") if (value := getattr(arguments, key))}
    return sweep.model_copy(update=given)


def _words(arguments: argparse.Namespace, out: Path) -> list[str]:
    """The arguments that say which runs the sweep has, for a later command."""
    lists = {key: ",".join(map(str, getattr(arguments, key) or [])) for key in ("targets", "seeds")}
    options = [("config", arguments.config), ("base", arguments.base), ("out", out), *lists.items()]
    options += [("vary", text) for text in arguments.vary]
    return [*(f"--{key}={value}" for key, value in options if value), *arguments.overrides]


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def numbers(text: str) -> list[int]:
    return list(map(int, names(text)))
