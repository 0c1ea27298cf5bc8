"""Ends a job that has stopped making progress, and names the rank at fault."""

import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch.distributed as dist

from ltc_scale.training.ranks import Ranks

ROLL_CALL_SECONDS = 3
LAUNCHERS = ("deepspeed", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run", "accelerate")


class Watchdog:
    """When a job stalls, each rank that can notes in the run's folder how many collectives it has begun.

    The rank at fault leaves no note, or is behind the others.
    """

    def __init__(self, folder: Path, ranks: Ranks, allowance: float, stop: Callable[[int], None]) -> None:
        self.folder, self.ranks, self.allowance, self.stop = folder, ranks, allowance, stop
        self.launchers = _launchers()
        self.last_beat, self.closed = time.monotonic(), threading.Event()
        if ranks.is_first:
            shutil.rmtree(folder, ignore_errors=True)
        self.thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self.thread.start()

    def beat(self) -> None:
        self.last_beat = time.monotonic()

    def allow(self, seconds: float) -> None:
        self.beat()
        self.allowance = seconds

    def close(self) -> None:
        self.closed.set()
        self.thread.join()
        faulthandler.cancel_dump_traceback_later()

    def roll_call(self) -> tuple[str | None, bool]:
        """Who is at fault, if that can be known, and whether this rank is the one to say so."""
        if self.ranks.world == 1:
            return "rank 0", True
        begun = {self.ranks.rank: dist.group.WORLD._get_sequence_number_for_group()}  # type: ignore[union-attr]
        with suppress(OSError, ValueError):
            self.folder.mkdir(exist_ok=True)
            (self.folder / str(self.ranks.rank)).write_text(str(begun[self.ranks.rank]))
            time.sleep(ROLL_CALL_SECONDS)
            begun |= {int(note.name): int(note.read_text()) for note in self.folder.iterdir()}
        silent = [rank for rank in range(self.ranks.world) if rank not in begun]
        behind = [rank for rank in sorted(begun) if begun[rank] == min(begun.values()) < max(begun.values())]
        culprits = silent or behind
        return f"rank {', '.join(map(str, culprits))}" if culprits else None, self.ranks.rank == min(begun)

    def _watch(self) -> None:
        while not self.closed.wait(0.5):
            # A hang that holds the interpreter's lock stops this thread too; this timer does not need the lock.
            faulthandler.dump_traceback_later(self.allowance + 30, exit=True, file=sys.__stderr__ or sys.stderr)
            if not all(map(_is_alive, self.launchers)):
                self.stop(signal.SIGTERM)
            if time.monotonic() - self.last_beat > self.allowance:
                self._give_up()

    def _give_up(self) -> None:
        culprit, speaks = self.roll_call()
        if speaks:
            print(
                f"\nError: no progress for {self.allowance:g} s: {culprit or 'a rank or the network'} is not "
                "responding. The same command resumes from the last checkpoint. If steps can be this slow, raise "
                "train.timeout.",
                file=sys.stderr,
                flush=True,
            )
        else:
            time.sleep(1)  # The first exit makes the launcher end all ranks, the speaker among them.
        os._exit(1)


def _launchers() -> list[psutil.Process]:
    """A signal kills some launchers outright, and their ranks would train on as orphans."""
    found = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if not any(Path(word).name in LAUNCHERS for word in ancestor.cmdline()[:4]):
                break
            found.append(ancestor)
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
