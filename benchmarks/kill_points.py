"""`kill -9` at seeded moments, then the same command: python -m benchmarks.kill_points SHARDS TARGET

Each run is killed at one of its file operations, or up to a few milliseconds after it. Steps are logged and saved
so often that these moments cover training, saving, evaluation and the writing of the model.
"""

import argparse
import itertools
import os
import random
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.forked_job import ForkedJob
from ltc_scale.reporting.history import read_history
from ltc_scale.reporting.result import Result

SETTINGS = [
    *("model.backbone=digits_small", "train.batch_per_domain=8", "train.steps=40", "train.checkpoint_every=6"),
    *("train.log_every=1", "train.evaluations=2", "train.evaluation_images=50", "monitoring.port=null"),
]
LONGEST_DELAY_SECONDS = 0.03


def on_file_operations(folder: Path, action: Callable[[str], None]) -> None:
    """Before each operation on a path in `folder`, call `action` with a text such as `os.rename checkpoints/x`."""

    def hook(event: str, arguments: tuple) -> None:
        if event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and str(arguments[0]).startswith(f"{folder}/"):
            action(f"{event} {Path(arguments[0]).relative_to(folder)}")

    sys.addaudithook(hook)


def kill_at(folder: Path, pattern: str, occurrence: int, delay: float, rank: int) -> None:
    """The first rank dies `delay` seconds after the `occurrence`th operation that matches, or just before it."""
    matches, die = itertools.count(1), partial(os.kill, os.getpid(), signal.SIGKILL)

    def count(operation: str) -> None:
        if re.fullmatch(pattern, operation) and next(matches) == occurrence:
            threading.Timer(delay, die).start() if delay else die()

    if rank == 0:
        on_file_operations(folder, count)


def differences(folder: Path, unbroken: Path) -> list[str]:
    """Where a run's model and history are not those of an unbroken run."""

    def history(run: Path) -> list[tuple]:
        return [(line.step, line.losses, line.accuracy) for line in read_history(run / "metrics.jsonl")]

    files = ["model/weights.safetensors", "model/model.json"]
    found = [name for name in files if (folder / name).read_bytes() != (unbroken / name).read_bytes()]
    return found + ([] if history(folder) == history(unbroken) else ["metrics.jsonl"])


def _print_operations(folder: Path, rank: int) -> None:
    if rank == 0:
        on_file_operations(folder, lambda operation: print(f"[{operation}]", end="", flush=True))


def _train(ranks: int, words: Sequence[str], prepare: Callable[[int], None] | None = None) -> str:
    with ForkedJob(ranks, words, prepare) as job:
        if job.wait() != [0] * ranks:
            sys.exit(job.output)
        return job.output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("target")
    parser.add_argument("--points", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    words = ["train", *SETTINGS, f"data.shards={options.shards}", f"data.target={options.target}"]
    generator, exact = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Path(scratch, "unbroken")
        output = _train(options.ranks, [*words, f"run.dir={unbroken}"], partial(_print_operations, unbroken))
        operations = re.findall(r"\[((?:open|os\.\w+|shutil\.\w+) .*?)\]", output)
        print(f"{'killed at':66}{'ms after':>9}{'resumed from':>14}  result")
        for index in sorted(generator.sample(range(len(operations)), options.points)):
            folder, operation = Path(scratch, str(index)), operations[index]
            occurrence = operations[: index + 1].count(operation)
            delay = generator.choice([0, generator.uniform(0, LONGEST_DELAY_SECONDS)])
            command = [*words, f"run.dir={folder}"]
            fault = partial(kill_at, folder, re.escape(operation), occurrence, delay)
            with ForkedJob(options.ranks, command, fault) as job:
                killed = job.wait([0])[0] == -signal.SIGKILL
            _train(options.ranks, command)
            faults = differences(folder, unbroken) + ([] if killed else ["it ended before the kill"])
            exact += not faults
            moment, resumed_from = f"{operation} #{occurrence}", Result.load(folder).resumed_from
            print(f"{moment:66}{1000 * delay:9.0f}{resumed_from:14}  {', '.join(faults) or 'identical'}", flush=True)
    print(f"{exact} of {options.points} runs were killed, resumed and ended bit-identical to the unbroken run.")
    return int(exact < options.points)


if __name__ == "__main__":
    sys.exit(main())
