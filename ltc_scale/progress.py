"""Progress bars that suit a terminal and a job's log alike."""

import sys
from dataclasses import dataclass

from tqdm import tqdm


@dataclass(frozen=True)
class Progress:
    quiet: bool

    def bar(self, description: str, total: int | None, *, done: int = 0, unit: str = " images") -> tqdm:
        return tqdm(
            desc=description,
            total=total,
            initial=done,
            unit=unit,
            unit_scale=unit == "B",
            disable=self.quiet,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            dynamic_ncols=True,
        )
