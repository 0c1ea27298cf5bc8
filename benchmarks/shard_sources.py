"""`ltc-scale shard` on each kind of source, and on ten times as much of it: python -m benchmarks.shard_sources

Each kind holds the same stand-ins for DomainNet, with a domain in one tar or in one Parquet row group.
"""

import argparse
import json
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.sharding import measure, ours
from harness.standins import KILOBYTES, write_standins
from ltc_scale.data.sharding.sources.lists import read_list


def _listed(images: Path, domain: str) -> Iterator[tuple[str, int]]:
    paths, labels, _ = read_list(images / f"{domain}_train.txt")
    return ((path, int(str(label))) for path, label in zip(paths, labels, strict=True))


def tars(images: Path, folder: Path, compressed: bool = False) -> Path:
    for domain in KILOBYTES:
        path = folder / f"{domain}.tar{'.gz' * compressed}"
        with tarfile.open(path, "w:gz", compresslevel=1) if compressed else tarfile.open(path, "w") as tar:
            for key, (image, label) in enumerate(_listed(images, domain)):
                for suffix, content in [(Path(image).suffix, (images / image).read_bytes()), (".cls", b"%d" % label)]:
                    header = tarfile.TarInfo(f"{key:09d}{suffix}")
                    header.size = len(content)
                    tar.addfile(header, BytesIO(content))
    return folder


def parquet(images: Path, folder: Path) -> Path:
    for domain in KILOBYTES:
        rows = [
            {"image": {"bytes": (images / path).read_bytes(), "path": path}, "label": label}
            for path, label in _listed(images, domain)
        ]
        # The stand-ins repeat, so a dictionary would hold them all in a few pages.
        pq.write_table(
            pa.Table.from_pylist(rows), folder / f"{domain}.parquet", use_dictionary=False, write_batch_size=100
        )
    return folder


def json_lines(images: Path, folder: Path) -> Path:
    with (folder / "metadata.jsonl").open("w") as file:
        for domain in KILOBYTES:
            for path, label in _listed(images, domain):
                print(json.dumps({"file_name": str(images / path), "domain": domain, "label": label}), file=file)
    return folder / "metadata.jsonl"


SOURCES: dict[str, Callable[[Path, Path], Path]] = {
    "lists": lambda images, _: images,
    "tars": tars,
    "gzipped tars": partial(tars, compressed=True),
    "Parquet": parquet,
    "JSON lines": json_lines,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-domain", type=int, default=300, help="images a domain (default: %(default)s)")
    counts = [factor * parser.parse_args().per_domain for factor in (1, 10)]
    print(f"{'':14}{'images':>8}{'CPU s':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        sets = {count: write_standins(Path(scratch, str(count)), count) for count in counts}
        for name, convert in SOURCES.items():
            for count, images in sets.items():
                (folder := Path(scratch, "source")).mkdir()
                _, cpu, peak = measure(ours, convert(images, folder))
                print(f"{name:14}{count * len(KILOBYTES):8,}{cpu:8.1f}{peak:9.0f}", flush=True)
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
