"""Training a sweep's runs on this machine, each in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from collections import deque

from ltc_scale.sweep.plan import Run

POLL_SECONDS = 0.2


def train_locally(runs: list[Run], jobs: int, gpus: list[str]) -> list[Run]:
    """`jobs` at a time on each of `gpus`, or in all if none is named. Returns those that failed; the rest go on."""
    places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
    free = deque((places * jobs)[: len(runs)])
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // len(free)))}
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
    return f"{run.setting.name} → {run.target}, seed {run.seed}"


def _last_words(run: Run) -> str:
    return run.log.read_text(errors="replace").strip().rpartition("\n")[2]
