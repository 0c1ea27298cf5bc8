"""Starting a sweep's runs: on this machine, or as one SLURM array with a job after it that writes the table."""

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

from ltc_scale.errors import UserError, note
from ltc_scale.host import usable_cores
from ltc_scale.sweep.plan import Run

POLL_SECONDS = 0.2
ADMISSION_FLAGS = ("--account=", "--partition=", "--qos=", "--reservation=")
"""What the table's job shares with the array. It needs none of the nodes and GPUs."""


def train_locally(runs: list[Run], jobs: int, gpus: list[str]) -> list[Run]:
    """`jobs` at a time on each of `gpus`, or in all if none is named. Returns those that failed; the rest go on."""
    places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
    free = deque((places * jobs)[: len(runs)])
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // len(free)))}
    waiting, failed = deque(runs), []
    running: dict[subprocess.Popen, tuple[Run, dict[str, str]]] = {}
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while waiting or running:
            while waiting and free:
                run, place = waiting.popleft(), free.popleft()
                print(f"[{len(runs) - len(waiting)}/{len(runs)}] {_name(run)}: training, with its output in {run.log}")
                running[_start(run, threads | os.environ | place)] = run, place
            sys.stdout.flush()
            time.sleep(POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                run, place = running.pop(process)
                free.append(place)
                if result := run.result():
                    run.discard_checkpoints()
                    print(f"{_name(run)}: {result.summary()}")
                else:
                    failed.append(run)
                    print(f"{_name(run)}: ended with status {process.returncode}. {_last_words(run)}")
    finally:
        # A trainer saves a checkpoint when it is told to stop.
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
        signal.signal(signal.SIGTERM, previous_handler)
    return failed


def _start(run: Run, environment: dict[str, str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "ltc_scale", "train", "--config", str(run.config_file)]
    with run.log.open("ab") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)


def _name(run: Run) -> str:
    return f"{run.setting.title} → {run.target}, seed {run.seed}"


def _last_words(run: Run) -> str:
    return run.log.read_text(errors="replace").strip().rpartition("\n")[2]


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
        note(f"The table's job was refused, so write the table afterwards with --table-only. {error}")


def _sbatch(*words: str) -> str:
    return _ask("sbatch", "--parsable", *words).strip().partition(";")[0]


def _ask(*command: str) -> str:
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise UserError(f"{command[0]} failed: {answer.stderr.strip()}\nCheck the flags in --sbatch, and the cluster.")
    return answer.stdout
