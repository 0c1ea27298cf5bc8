"""Killing a run at a chosen file operation, and comparing it with an unbroken one."""

import itertools
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ltc_scale.runs.history import read_history


def on_file_operations(folder: Path, action: Callable[[str], None]) -> None:
    """Before each operation on a path in `folder`, call `action` with a text such as `os.rename checkpoints/x`."""

    def hook(event: str, arguments: tuple) -> None:
        if event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and str(arguments[0]).startswith(f"{folder}/"):
            action(f"{event} {Path(arguments[0]).relative_to(folder)}")

    sys.addaudithook(hook)


def kill_at(folder: Path, pattern: str, occurrence: int, delay: float, rank: int) -> None:
    """The first rank dies `delay` seconds after the `occurrence`th operation that matches, or just before it."""
    matches, die = itertools.count(1), partial(os.kill, os.getpid(), signal.SIGKILL)

    def count(operation: str) -> None:
        if re.fullmatch(pattern, operation) and next(matches) == occurrence:
            threading.Timer(delay, die).start() if delay else die()

    if rank == 0:
        on_file_operations(folder, count)


def differences(folder: Path, unbroken: Path) -> list[str]:
    """Where a run's model and history are not those of an unbroken run."""

    def history(run: Path) -> list[tuple]:
        return [(line.step, line.losses, line.accuracy) for line in read_history(run / "metrics.jsonl")]

    files = ["model/weights.safetensors", "model/model.json"]
    found = [name for name in files if (folder / name).read_bytes() != (unbroken / name).read_bytes()]
    return found + ([] if history(folder) == history(unbroken) else ["metrics.jsonl"])
