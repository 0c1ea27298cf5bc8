"""Seconds to the first batch at DomainNet's size, with ResNet-101: python -m benchmarks.startup

The index has all 586,575 entries, which point again and again at a few stand-in images.
"""

import argparse
import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
import torch.distributed as dist

from benchmarks.speed.workloads import WORKLOADS, scratch_folder
from ltc_scale.config.schema import TrainSettings
from ltc_scale.data.manifest import Manifest, Split, StoredFile
from ltc_scale.data.task import open_task
from ltc_scale.distributed.ranks import join_ranks
from ltc_scale.host import lasting_objects
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.training.assembly import assemble

DOMAINNET = {
    "clipart": {"train": 33_525, "test": 14_604},
    "infograph": {"train": 36_023, "test": 15_582},
    "painting": {"train": 50_416, "test": 21_850},
    "quickdraw": {"train": 120_750, "test": 51_750},
    "real": {"train": 120_906, "test": 52_041},
    "sketch": {"train": 48_212, "test": 20_916},
}


def inflate(folder: Path, manifest: Manifest, share: float = 1) -> None:
    for domain, counts in DOMAINNET.items():
        small = manifest.splits[domain]["train"]
        (tar,), rows = small.shards, np.load(folder / small.index.path)
        for split, whole in counts.items():
            count = round(share * whole)
            index, path = np.resize(rows, count), folder / f"{domain}-{split}-inflated.npy"
            index["shard"] = np.arange(count) // len(rows)
            index["label"] = np.random.default_rng(count).integers(len(manifest.classes), size=count)
            index["crc32"] += split == "test"  # They are not read, and must not pass for copies of training images.
            np.save(path, index)
            content = path.read_bytes()
            stored = StoredFile(path=path.name, bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
            tars = [tar] * math.ceil(count / len(rows))
            manifest.splits[domain][split] = Split(images=count, labelled=count, index=stored, shards=tars)
    manifest.save(folder)


@contextmanager
def timed(label: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{label:48}{time.perf_counter() - wall:6.2f} s, {time.process_time() - cpu:6.2f} s of CPU")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    ranks = join_ranks(TrainSettings().startup_timeout)
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    with lasting_objects():
        for name in ("deepspeed", "timm"):
            import_module(name)
    with scratch_folder(Path("runs"), ranks) as scratch:
        config, task = WORKLOADS["resnet101"].open(scratch, ranks)
        ranks.on_first(lambda: inflate(task.folder, task.manifest))
        entries = sum(sum(counts.values()) for counts in DOMAINNET.values())
        with timed(f"In all, for {entries:,} entries"):
            with timed("Reading the manifest, checking the files"):
                task = open_task(task.folder, task.target, task.sources)
            with timed("Loading the indexes, building network and engine"):
                job = assemble(config, task, ranks)
            with timed("Shuffling, starting DALI, the first batch"):
                batches = job.batches(Cursor())
                next(batches)
        del batches  # Its threads are still reading ahead in the folder.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
