"""Images that can only be read in order, from Parquet or a compressed tar, wait in a scratch file to be shuffled."""

import tempfile
from pathlib import Path
from typing import BinaryIO

from ltc_scale.data.sharding.files import Stretch
from ltc_scale.data.sharding.output import claimed


class Scratch:
    """It lies in OUT, whose disk is meant for images. It has no name there, so not even a killed run leaves it."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.file: BinaryIO | None = None

    def keep(self, content: bytes, path: str) -> Stretch:
        if self.file is None:
            with claimed(self.out):
                self.file = tempfile.TemporaryFile(dir=self.out)  # noqa: SIM115
            self.opened_as = Path(f"/proc/self/fd/{self.file.fileno()}")  # Forked workers inherit it.
        offset = self.file.tell()
        self.file.write(content)
        self.file.flush()
        return Stretch(self.opened_as, offset, len(content), path)

    def close(self) -> None:
        if self.file:
            self.file.close()
