"""Keeping a folder to one writer, on any file system and across nodes."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

from ltc_scale.errors import UserError, note

LEASE_SECONDS = 20
"""A lease that is not renewed for this long is taken to be a dead process's."""
RENEWAL_SECONDS = 2
EXIT_SECONDS = 5
"""The processes of a killed job take a moment to leave."""


class FolderLock:
    """Held from its creation until `release`, the end of a `with`, or the end of the process.

    It is two locks. flock on `file` is exact, but shared file systems may lack it, or honour it only within a node. So
    the holder also keeps renewing a lease beside `file`, which needs nothing of the file system. `file` itself stays.

    A folder that is in use raises `refusal` as a user's error. Without a `refusal`, this waits for its turn.
    """

    def __init__(self, file: Path, refusal: str | None = None) -> None:
        with ExitStack() as held:
            try:
                _take_flock(held, file, patient=refusal is None)
                _take_lease(held, Path(f"{file}.lease"), patient=refusal is None)
            except Timeout:
                raise UserError(refusal) from None
            self._held = held.pop_all()

    def release(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _take_flock(held: ExitStack, file: Path, patient: bool) -> None:
    try:
        held.enter_context(FileLock(file, -1 if patient else EXIT_SECONDS, thread_local=False, fallback_to_soft=False))
    except Timeout:
        raise
    except OSError:
        pass  # Each file system has its own code for "no flock". Any other fault will stop the lease as well.


def _take_lease(held: ExitStack, file: Path, patient: bool) -> None:
    lease = SoftFileLease(
        file,
        timeout=LEASE_SECONDS + EXIT_SECONDS,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=RENEWAL_SECONDS,
        on_compromise=_end_process,
        thread_local=False,
    )
    while not lease.is_locked:
        try:
            held.enter_context(lease)
        except Timeout:
            with suppress(FileNotFoundError):
                # A node that crashes can leave its lease empty, and filelock never takes over an empty one.
                if not file.read_bytes():
                    file.unlink()
                elif not patient:
                    raise


def _end_process(loss: LeaseCompromise) -> None:
    """Another process may be writing to the folder now, so this one must not even save its work."""
    with suppress(OSError):
        note(
            f"\nError: this process has lost its lock on {Path(loss.lock_file).parent}. The folder was deleted, was "
            "out of reach, or went to another job while this one was suspended. If no other job is at work there, run "
            "the same command again."
        )
    os._exit(1)
