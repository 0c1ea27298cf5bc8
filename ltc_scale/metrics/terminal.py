"""Progress for a person: a bar on a terminal, and a line now and then in a log."""

import sys
import time

from tqdm import tqdm

from ltc_scale.metrics import RunFacts
from ltc_scale.runs.history import Record

SECONDS_BETWEEN_LINES = 20


class TerminalSink:
    def __init__(self, facts: RunFacts) -> None:
        self.last_step, self.printed_at = facts.last_step, float("-inf")
        layout = "{percentage:3.0f}%|{bar:16}| {desc}"
        self.bar = tqdm(total=facts.last_step, initial=facts.first_step, disable=None, bar_format=layout)

    def write(self, record: Record) -> None:
        parts = [f"step {record.step:,}/{self.last_step:,}"]
        if record.loss is not None:
            parts.append(f"loss {record.loss:.3f}")
        if record.images_per_second and record.seconds_left is not None:
            parts += [f"{record.images_per_second:,.0f} images/s", f"{tqdm.format_interval(record.seconds_left)} left"]
        if record.skipped_steps:
            parts.append(f"{record.skipped_steps} skipped")
        if not self.bar.disable:
            self.bar.set_description_str("  ".join(parts), refresh=False)
            self.bar.update(record.step - self.bar.n)
        elif time.monotonic() - self.printed_at > SECONDS_BETWEEN_LINES:
            self.printed_at = time.monotonic()
            self._say("  ".join(parts))
        if record.accuracy is not None and (counts := record.scored_images):
            scores = [f"{domain} {accuracy:.1f}% of {counts[domain]:,}" for domain, accuracy in record.accuracy.items()]
            self._say("  ".join([parts[0], *scores, f"target score {record.target_score:.3f}"]))

    def close(self, ending: str) -> None:
        self.bar.close()

    def _say(self, line: str) -> None:
        tqdm.write(line)
        sys.stdout.flush()
