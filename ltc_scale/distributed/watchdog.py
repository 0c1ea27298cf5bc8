"""Ends a job that has lost a rank or stopped making progress, and names the rank at fault."""

import faulthandler
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import note

POLL_SECONDS = 1
ROLL_CALL_SECONDS = 5
TOLD = "told"
FROZEN_EXTRA_SECONDS = 30


class Answer(NamedTuple):
    collectives: int
    """How many this rank has begun."""
    timed_out: bool


class Watchdog:
    """A rank that is in trouble calls the roll in a shared folder, and every rank that can answers there.

    The rank at fault gives no answer, or has begun fewer collectives than the others.
    """

    def __init__(self, folder: Path, ranks: Ranks, allowance: float) -> None:
        self.folder, self.ranks, self.allowance = folder, ranks, allowance
        ranks.on_first(self._clear_roll)
        self.last_beat, self.closed, self.ending = time.monotonic(), threading.Event(), threading.Lock()
        self.thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self.thread.start()

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self.last_beat

    def beat(self) -> None:
        self.last_beat = time.monotonic()

    def allow(self, seconds: float) -> None:
        self.beat()
        self.allowance = seconds

    def close(self) -> None:
        self.closed.set()
        self.thread.join()
        faulthandler.cancel_dump_traceback_later()

    def end_job(self, *, timed_out: bool = False) -> NoReturn:
        """Leaves without unwinding, which could wait for ever on the collective that has failed."""
        with self.ending:
            answers = self._call_roll(timed_out)
            if self.ranks.rank == min(answers):
                with suppress(OSError):
                    note(f"\nError: {self._verdict(answers)}")
                    (self.folder / TOLD).touch()
            else:  # The first exit makes the launcher end all ranks, the one that names the fault among them.
                _wait_for((self.folder / TOLD).exists)
            os._exit(1)

    def _watch(self) -> None:
        while not self.closed.wait(POLL_SECONDS):
            # A hang that holds the interpreter's lock stops this thread too; this timer does not need the lock.
            faulthandler.dump_traceback_later(self.allowance + FROZEN_EXTRA_SECONDS, exit=True, file=2)
            if self.quiet_seconds > self.allowance:
                self.end_job(timed_out=True)
            if self.ranks.world > 1 and self._answers():
                self.end_job()

    def _clear_roll(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.ranks.world > 1:
            self.folder.mkdir(exist_ok=True)

    def _call_roll(self, timed_out: bool) -> dict[int, Answer]:
        if self.ranks.world == 1:
            return {0: Answer(0, timed_out)}
        own = Answer(dist.group.WORLD._get_sequence_number_for_group(), timed_out)  # type: ignore[union-attr]
        with suppress(OSError):
            # All in the name, so that it is never read half written, and needs no room on a full disk.
            (self.folder / f"{self.ranks.rank}-{own.collectives}-{own.timed_out:d}").touch()
        _wait_for(lambda: len(self._answers()) == self.ranks.world)
        return self._answers() | {self.ranks.rank: own}

    def _answers(self) -> dict[int, Answer]:
        with suppress(OSError, ValueError):
            notes = [map(int, file.name.split("-")) for file in self.folder.glob("*-*-*")]
            return {rank: Answer(collectives, bool(timed_out)) for rank, collectives, timed_out in notes}
        return {}

    def _verdict(self, answers: dict[int, Answer]) -> str:
        silent = [rank for rank in range(self.ranks.world) if rank not in answers]
        counts = {rank: answer.collectives for rank, answer in sorted(answers.items())}
        behind = [rank for rank, count in counts.items() if count == min(counts.values()) < max(counts.values())]
        remedy = "The same command resumes from the last checkpoint."
        if not any(answer.timed_out for answer in answers.values()):
            return f"The job lost {_names(silent) or 'the network between its ranks'}. {remedy}"
        culprit = _names(silent or behind) or ("rank 0" if self.ranks.world == 1 else "a rank or the network")
        return (
            f"No progress for {self.allowance:g} s: {culprit} is not responding. {remedy} If the job can be this slow, "
            "raise train.timeout, or train.startup_timeout for its start."
        )


def _wait_for(condition: Callable[[], bool]) -> None:
    """A rank that is lost never answers, so the wait has an end."""
    deadline = time.monotonic() + ROLL_CALL_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 10)


def _names(ranks: list[int]) -> str:
    return f"rank {', '.join(map(str, ranks))}" if ranks else ""
