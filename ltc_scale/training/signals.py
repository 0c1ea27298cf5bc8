"""Requests to stop. A handler only notes one; the loop passes it to all ranks, which save and leave together."""

import signal
from types import FrameType

TRY_AGAIN = 75
"""EX_TEMPFAIL: the exit status after SIGUSR1, on which the SLURM script requeues the job."""


class StopRequest:
    def __init__(self) -> None:
        """SIGUSR1 is caught from the start. The others may kill the process until there is work to lose."""
        self.signal = 0
        signal.signal(signal.SIGUSR1, self._note)

    def catch_all(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        # Being cancelled outranks the time limit's warning: a cancelled job must not requeue itself.
        if number != signal.SIGUSR1 or not self.signal:
            self.signal = number


def exit_status(signals: set[int]) -> int:
    others = signals - {signal.SIGUSR1}
    return 128 + max(others) if others else TRY_AGAIN
