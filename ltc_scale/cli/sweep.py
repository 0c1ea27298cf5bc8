"""Train targets × seeds × settings, and write their table. The same command again resumes the sweep."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from ltc_scale.cli.output import add_overwrite, csv_like, marked, refuse_to_replace
from ltc_scale.errors import UserError
from ltc_scale.text import join_names, split_names

if TYPE_CHECKING:
    from ltc_scale.sweep.definition import Sweep
    from ltc_scale.sweep.plan import Run

MAX_JOBS = 1000
OUTPUTS = {
    "table.md": marked(b"Target accuracy at the last step", b"The label-free target score"),
    "table.tex": marked(b"% Written by ltc-scale sweep"),
    "table.csv": csv_like(r"setting(\t[^\t]* (mean|deviation|seeds))+", ".*"),
    "runs.csv": csv_like(r"setting\ttarget\tseed\t.*\tfolder", ".*"),
    "curves.svg": marked(b"<svg", b"target accuracy, %"),
}


def sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a sweep file, a shipped sweep such as table7_pacs, or what `train` takes")
    add("overrides", nargs="*", metavar="key=value", help="settings for all runs; a row's own settings win")
    add("--targets", metavar="A,B", type=split_names, help="default: the file's, or else every domain with labels")
    add("--seeds", metavar="0,1", type=numbers, help="default: the file's, or else 0,1,2")
    add("--vary", metavar="KEY=A,B", action="append", default=[], help="repeat each row for these values; may repeat")
    add("--base", metavar="FILE_OR_PRESET", help="the configuration to build on, in place of the file's")
    add("--out", metavar="DIR", type=Path, help="the folder for runs and tables (default: runs/sweeps/NAME)")
    add("--jobs", metavar="N", type=int, help="runs at a time (default: 1 on each GPU; under SLURM, no limit)")
    add("--gpus", metavar="0,1", type=split_names, default=[], help="spread local runs over these GPUs, one GPU a run")
    add("--keep-checkpoints", action="store_true", help="keep the checkpoints of runs that have finished")
    add_overwrite(parser)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--slurm", action="store_true", help="submit the runs as a SLURM array, and return")
    mode("--dry-run", action="store_true", help="check and list the runs, and write nothing")
    mode("--table-only", action="store_true", help="write the table of what has finished, and train nothing")
    add("--sbatch", metavar="FLAGS", type=shlex.split, default=[], help="as in --sbatch='--gpus-per-node=1 --time=60'")
    add("--script", metavar="FILE", type=Path, default="launch/train.sbatch", help="for sbatch (default: %(default)s)")


def sweep(arguments: argparse.Namespace) -> None:
    """Train targets × seeds × settings, and write their table. The same command again resumes the sweep."""
    from ltc_scale.sweep.launching import submit, train_locally
    from ltc_scale.sweep.plan import adopt, locked, plan_runs, refuse_missing_models, write_configs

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
    if not arguments.table_only:
        refuse_missing_models(pending)
    if arguments.dry_run:
        print(*(each.folder for each in pending), f"{len(pending)} of {len(runs)} runs are still to train.", sep="\n")
        return
    adopt(out)
    _refuse_to_replace_outputs(out, arguments.overwrite)
    failed = []
    if pending and not arguments.table_only:
        with locked(out):
            write_configs(pending, arguments.keep_checkpoints)
            if arguments.slurm:
                submit(pending, out, arguments.script, arguments.sbatch, arguments.jobs, _words(arguments, out))
                return
            failed = train_locally(pending, arguments.jobs or 1, arguments.gpus)
    if not arguments.keep_checkpoints:
        for run in runs:
            run.discard_checkpoints()
    _summarise(sweep.title or name, runs, out, arguments)
    if failed:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed: see {failed[0].log}. The same command retries them."
        )


def _refuse_to_replace_outputs(out: Path, overwrite: bool) -> None:
    for name, is_own in OUTPUTS.items():
        refuse_to_replace(out / name, is_own, overwrite)


def _summarise(title: str, runs: list["Run"], out: Path, arguments: argparse.Namespace) -> None:
    from ltc_scale.storage import write_whole
    from ltc_scale.sweep.table import table_files

    files = table_files(title, [*[f"--base={arguments.base}"] * bool(arguments.base), *arguments.overrides], runs)
    print(f"\n{files['table.md'].decode()}")
    _refuse_to_replace_outputs(out, arguments.overwrite)
    for name, content in files.items():
        write_whole(out / name, content)
    finished = sum(run.result() is not None for run in runs)
    print(f"{finished} of {len(runs)} runs are finished. Wrote {', '.join(files)} in {out}.")


def _sweep(arguments: argparse.Namespace) -> "Sweep":
    from ltc_scale.sweep.definition import Sweep, read_sweep
    from ltc_scale.sweep.plan import vary_rows

    given = {key: value for key in ("targets", "seeds", "base") if (value := getattr(arguments, key))}
    sweep = (read_sweep(arguments.config) if arguments.config else Sweep()).model_copy(update=given)
    for key, _, values in (text.partition("=") for text in arguments.vary):
        if not values:
            raise UserError(f"--vary {key} has no values. Write it as --vary method.graph=true,false.")
        vary_rows(sweep, key, list(split_names(values)))
    return sweep


def _words(arguments: argparse.Namespace, out: Path) -> list[str]:
    """The arguments that say which runs the sweep has, for a later command."""
    lists = {key: join_names(map(str, getattr(arguments, key) or [])) for key in ("targets", "seeds")}
    options = [("config", arguments.config), ("base", arguments.base), ("out", out), *lists.items()]
    options += [("vary", text) for text in arguments.vary]
    flags = ["--overwrite"] * arguments.overwrite + ["--keep-checkpoints"] * arguments.keep_checkpoints
    return [*(f"--{key}={value}" for key, value in options if value), *flags, *arguments.overrides]


def numbers(text: str) -> list[int]:
    return list(map(int, split_names(text)))
