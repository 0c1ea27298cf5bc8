"""Shard digit folders (DOMAIN/SPLIT/CLASS/IMAGE) with one domain's classes thinned from 10 to 1, in train and test."""

import argparse
from pathlib import Path

from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.images.finding import find_images

SKEW = 10


def skewed(source: Path, target: str) -> Catalogue:
    catalogue = Catalogue()
    for split in sorted(path for path in source.glob("*/*") if path.is_dir()):
        classes = {folder.name: list(find_images(folder)) for folder in sorted(split.iterdir())}
        smallest = min(map(len, classes.values()))
        for number, (name, files) in enumerate(classes.items()):
            kept = round(smallest / SKEW ** (number / (len(classes) - 1))) if split.parent.name == target else None
            for file in files[:kept]:
                catalogue.add(split.parent.name, split.name, DiskFile(source, str(file.relative_to(source))), name)
    return catalogue


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--target", default="mnist_m")
    arguments = parser.parse_args()
    build_shards(skewed(arguments.source, arguments.target), arguments.out)
