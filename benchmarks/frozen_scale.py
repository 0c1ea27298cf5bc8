"""The frozen stage at DomainNet's size, on synthetic features: python -m benchmarks.frozen_scale [--share 0.1]

It is a whole `ltc-scale train` run with `real` as the target, in which only the pass through the backbone is replaced.
"""

import argparse
import resource
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from benchmarks.startup import inflate
from harness.standins import CLASSES, domainnet_shards
from ltc_scale import cli
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import ImageSet, open_split
from ltc_scale.method.batch import Features
from ltc_scale.training.feature_pass import FeaturePass

TARGET = "real"
STYLE, NOISE = 1.5, 4
"""Lengths of a domain's shift and of an image's own noise, where a class's mean has length 1."""


def synthetic_features(sets: Sequence[ImageSet], target: ImageSet, width: int) -> list[Features]:
    """`target` has the labels that the run is not shown."""
    torch.manual_seed(0)
    means, found = torch.randn(CLASSES, width), []
    styles = {images.tars[0]: STYLE * torch.randn(width) for images in sets}
    for images in sets:
        labels = torch.from_numpy(images.labels.astype("int64"))
        truth = labels if labels.min() >= 0 else torch.from_numpy(target.labels.astype("int64"))
        values = NOISE * torch.randn(len(images), width) + means[truth] + styles[images.tars[0]]
        found.append(Features(values.half(), labels, torch.randint(256, (len(images), 16), dtype=torch.uint8)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of DomainNet's images")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        domainnet_shards(shards := Path(scratch, "shards"))
        inflate(shards, manifest := Manifest.load(shards), arguments.share)
        target = open_split(shards, manifest, TARGET, "train")
        settings = [f"data.shards={shards}", f"data.target={TARGET}", f"run.dir={scratch}/run", "monitoring.port=null"]
        settings += ["train.finetune=false", "data.source_images=null", *arguments.overrides]
        start, cpu_start = time.perf_counter(), time.process_time()
        with mock.patch.object(FeaturePass, "__call__", lambda own, sets: synthetic_features(sets, target, own.width)):
            if status := cli.main(["train", *settings]):
                raise SystemExit(status)
    images = sum(splits["train"].images for splits in manifest.splits.values())
    print(
        f"\n{images:,} training images, {len(target):,} of them the target's: {time.perf_counter() - start:.0f} s, "
        f"{time.process_time() - cpu_start:.0f} s of CPU, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB at most"
    )


if __name__ == "__main__":
    main()
