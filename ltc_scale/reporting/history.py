"""metrics.jsonl."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from ltc_scale.errors import UserError
from ltc_scale.reporting.records import Record
from ltc_scale.storage import write_whole


class HistorySink:
    def __init__(self, path: Path, first_step: int) -> None:
        """Steps past the checkpoint that the run resumes from will be taken again, so their lines go."""
        self.path = path
        write_whole(path, b"".join(_line(record) for record in read_history(path) if record.step <= first_step))

    def write(self, record: Record) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(_line(record))
        except OSError as error:
            raise UserError(
                f"{self.path} could not be written: {error.strerror}. Checkpoints are intact. Make room, and the same "
                "command resumes."
            ) from None

    def close(self, ending: str) -> None:
        pass


def read_history(path: Path) -> Iterator[Record]:
    """A line that a crash cut short is passed over."""
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            yield Record.model_validate_json(line)
        except ValidationError:
            continue


def _line(record: Record) -> bytes:
    return record.model_dump_json(exclude_none=True).encode() + b"\n"
