"""Ends a job that has lost a rank or stopped making progress, and names the rank at fault."""

import faulthandler
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from ltc_scale.training.ranks import Ranks

POLL_SECONDS = 1
ROLL_CALL_SECONDS = 5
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
                    print(f"\nError: {self._verdict(answers)}", file=sys.stderr, flush=True)
            else:
                time.sleep(3 * POLL_SECONDS)  # The first exit makes the launcher end all ranks, the speaker among them.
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
        time.sleep(ROLL_CALL_SECONDS)
        return self._answers() | {self.ranks.rank: own}

    def _answers(self) -> dict[int, Answer]:
        with suppress(OSError, ValueError):
            notes = [map(int, note.name.split("-")) for note in self.folder.iterdir()]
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


def _names(ranks: list[int]) -> str:
    return f"rank {', '.join(map(str, ranks))}" if ranks else ""
