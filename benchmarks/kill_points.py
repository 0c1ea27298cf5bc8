"""`kill -9` at seeded moments, then the same command: python -m benchmarks.kill_points SHARDS TARGET

Each run is killed at one of its file operations, or up to a few milliseconds after it. Steps are logged and saved
so often that these moments cover training, saving, evaluation and the writing of the model.
"""

import argparse
import random
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from harness.forked_job import ForkedJob
from harness.kills import differences, kill_at, on_file_operations
from ltc_scale.runs.cards import Result

SETTINGS = [
    *("model.backbone=digits_small", "train.batch_per_domain=8", "train.steps=40", "train.checkpoint_every=6"),
    *("train.log_every=1", "train.evaluations=2", "train.evaluation_images=50", "monitoring.port=null"),
]
LONGEST_DELAY_SECONDS = 0.03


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
