"""Host memory over a long run of the smallest network: python -m benchmarks.host_memory

It is a whole run, with its log, evaluations and checkpoints.
"""

import argparse
import statistics
import threading
import time
from itertools import pairwise
from pathlib import Path

import psutil
import torch.distributed as dist

from benchmarks.speed.contenders import train_quietly
from benchmarks.speed.workloads import WORKLOADS, scratch_folder
from ltc_scale.config.schema import TrainSettings
from ltc_scale.distributed.ranks import join_ranks

PARTS = 10
SAMPLE_SECONDS = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, such as train.steps=2000")
    settings = ["train.steps=10000", "train.batch_per_domain=2", "train.evaluations=5", "train.checkpoint_every=1000"]
    settings += ["train.average=0.05", *parser.parse_args().overrides]
    ranks = join_ranks(TrainSettings().startup_timeout)
    samples: list[tuple[float, int]] = []
    done = threading.Event()

    def watch() -> None:
        process = psutil.Process()
        while not done.wait(SAMPLE_SECONDS):
            samples.append((time.time(), process.memory_info().rss))

    with scratch_folder(Path("runs"), ranks) as scratch:
        config, task = WORKLOADS["digits_small"].open(scratch, ranks, [*settings, f"run.dir={scratch / 'run'}"])
        threading.Thread(target=watch, daemon=True).start()
        records = train_quietly(config, task, ranks)
        done.set()
    print("| Steps | Median resident MB |\n|---|---|")
    for first, last in pairwise(records[(len(records) - 1) * part // PARTS] for part in range(PARTS + 1)):
        if sizes := [size for moment, size in samples if first.time <= moment < last.time]:
            print(f"| {first.step:,} to {last.step:,} | {statistics.median(sizes) / 1e6:,.0f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
