"""Real ranks, forked from a server that has already imported torch and DeepSpeed, which saves seconds on each."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from ltc_scale.cli import main
from ltc_scale.distributed.launchers import local_ranks

PATIENCE_SECONDS = 600

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["harness.forked_imports"])


class ForkedJob:
    """`ltc-scale WORDS` on CPU ranks. Each first calls `prepare(rank)`, which must be importable: a fault, say."""

    def __init__(self, world: int, words: Sequence[object], prepare: Callable[[int], None] | None = None) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        self.log = Path(self.scratch.name, "log")
        self.log.touch()
        self.ranks = [
            _context.Process(target=_be_rank, args=(rank, job, list(map(str, words)), self.log, prepare))
            for rank, job in enumerate(local_ranks(world))
        ]
        for process in self.ranks:
            process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.scratch.cleanup()

    @property
    def output(self) -> str:
        return self.log.read_text()

    def wait(self, ranks: Sequence[int] | None = None) -> list[int | None]:
        """The exit statuses; None for a rank that is still running."""
        for rank in range(len(self.ranks)) if ranks is None else ranks:
            self.ranks[rank].join(PATIENCE_SECONDS)
        return [process.exitcode for process in self.ranks]

    def kill(self) -> None:
        for process in self.ranks:
            process.kill()
        self.wait()


def _be_rank(rank: int, job: dict, words: list[str], log: Path, prepare: Callable[[int], None] | None) -> None:
    multiprocessing.set_start_method("fork", force=True)  # As in a process of its own; a kill then leaks no locks.
    os.environ.update(job)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if prepare:
        prepare(rank)
    sys.exit(main(words))
