"""Work on every core, with results in order and a bounded number of them in memory."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import TypeVar

from ltc_scale.errors import UserError
from ltc_scale.host import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")

JOBS_PER_TASK = 32


class Workers:
    def __init__(self, count: int | None) -> None:
        self.count = count or usable_cores()
        # Forked workers start at once, and ask for no `if __name__ == "__main__"` in a calling script.
        self.pool = ProcessPoolExecutor(self.count, multiprocessing.get_context("fork"), initializer=_start_worker)

    def map(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        remaining = iter(jobs)
        running: deque[Future[list[Result]]] = deque()
        try:
            while task := list(islice(remaining, JOBS_PER_TASK)):
                running.append(self.pool.submit(list, map(function, task)))
                if len(running) > 4 * self.count:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        except (BrokenProcessPool, MemoryError):
            raise UserError(
                "A worker process died, most likely for lack of memory. Run the command again with fewer --workers: "
                "it goes on from where it stopped."
            ) from None

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    gc.freeze()  # A collection would touch, and so copy, all that the parent holds.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A killed parent cannot stop its workers, and they would hold the output folder's lock for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
