"""A sweep's runs as one SLURM array of launch/train.sbatch, and a job after it that writes the table."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ltc_scale.errors import UserError
from ltc_scale.sweep.plan import Run

ADMISSION_FLAGS = ("--account=", "--partition=", "--qos=", "--reservation=")
"""What the table's job shares with the array. It needs none of the nodes and GPUs."""


def submit(
    runs: list[Run], out: Path, script: Path, flags: list[str], jobs: int | None, sweep_words: list[str]
) -> None:
    """`sweep_words` are the arguments that describe this sweep."""
    if not script.is_file():
        raise UserError(f"There is no {script}. Submit from the repository, or give a copy of it as --script FILE.")
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on PATH. Submit from a login node, or leave --slurm out to train here.")
    folder = out.resolve() / "slurm"
    name = f"sweep-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
    # Tasks find their runs by number, so the numbers must not change while any is queued.
    if queued := _ask("squeue", "--noheader", f"--name={name}", "--format=%F").split():
        raise UserError(f"Job {queued[0]} is still at work on {out}. Wait for it, or end it: scancel --name={name}")
    folder.mkdir(exist_ok=True)
    for number, run in enumerate(runs):
        shutil.copyfile(run.config_file, folder / f"{number}.json")
    logs = str(folder).replace("%", "%%")
    tasks = f"--array=0-{len(runs) - 1}" + (f"%{jobs}" if jobs else "")
    array = _sbatch(*flags, f"--job-name={name}", tasks, f"--output={logs}/%A_%a.log", str(script), str(folder))
    print(f"Submitted {len(runs)} runs as job {array}, with their logs in {folder}.")

    table = shlex.join([sys.executable, "-m", "ltc_scale", "sweep", "--table-only", *sweep_words])
    shared = [flag for flag in flags if flag.startswith(ADMISSION_FLAGS)]
    try:
        after = [f"--dependency=afterany:{array}", "--time=10", f"--output={logs}/table.log", f"--wrap={table}"]
        print(f"Job {_sbatch(*shared, f'--job-name={name}', *after)} will then write {out / 'table.md'}.")
    except UserError as error:
        print(f"The table's job was refused, so write the table afterwards with --table-only. {error}", file=sys.stderr)


def _sbatch(*words: str) -> str:
    return _ask("sbatch", "--parsable", *words).strip().partition(";")[0]


def _ask(*command: str) -> str:
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise UserError(f"{command[0]} failed: {answer.stderr.strip()}\nCheck the flags in --sbatch, and the cluster.")
    return answer.stdout
