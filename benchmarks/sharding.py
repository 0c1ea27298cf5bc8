"""`ltc-scale shard` beside Pillow and ShardWriter on all cores, and at 10× the size: python -m benchmarks.sharding

Each run is a process of its own on the same stand-ins for DomainNet. Its clock starts after the imports.
"""

import argparse
import io
import multiprocessing
import os
import random
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from harness.standins import KILOBYTES, write_standins
from ltc_scale.data.sharding import SHORTER_SIDE
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.splits import TAR_BYTES, TAR_IMAGES
from ltc_scale.host import usable_cores
from ltc_scale.images.cleaning import JPEG_QUALITY, MAX_ASPECT, RESAMPLING, image_to_store

Contender = Callable[[Path, Path], None]


class Measure(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    """Of the largest process."""


def ours(source: Path, out: Path) -> None:
    build_shards(source, out, quiet=True)


def plain_loop(source: Path, out: Path) -> None:
    _shard_writer_loop(source, out, _plain_cleaning)


def loop_with_our_cleaning(source: Path, out: Path) -> None:
    """Shows how much of the gain is the cleaning code's."""
    _shard_writer_loop(source, out, _our_cleaning)


def _our_cleaning(content: bytes) -> tuple[bytes, str]:
    return image_to_store(content, SHORTER_SIDE)[:2]


def _shard_writer_loop(source: Path, out: Path, clean: Callable[[bytes], tuple[bytes, str]]) -> None:
    from webdataset import ShardWriter

    out.mkdir()
    with multiprocessing.get_context("fork").Pool() as pool:
        for listing in sorted(source.glob("*.txt")):
            lines = [line.split() for line in listing.read_text().splitlines()]
            random.Random(0).shuffle(lines)
            cleaned = pool.imap(partial(_read_and_clean, clean), [source / path for path, _ in lines], chunksize=16)
            with ShardWriter(f"{out}/{listing.stem}-%05d.tar", TAR_IMAGES, TAR_BYTES, verbose=0) as writer:
                for key, ((path, label), (content, extension)) in enumerate(zip(lines, cleaned, strict=True)):
                    writer.write({"__key__": f"{key:09d}", extension: content, "txt": path, "cls": int(label)})


def _read_and_clean(clean: Callable[[bytes], tuple[bytes, str]], path: Path) -> tuple[bytes, str]:
    return clean(path.read_bytes())


def _plain_cleaning(content: bytes) -> tuple[bytes, str]:
    """The same rules in Pillow's usual calls. A clean file keeps its bytes here too."""
    image: Image.Image = Image.open(io.BytesIO(content))
    image.load()
    extension = "jpg" if image.format == "JPEG" else "png"
    scale = min(1, SHORTER_SIDE / min(image.size), MAX_ASPECT * SHORTER_SIDE / max(image.size))
    upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    plain = image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L") and not image.has_transparency_data
    if scale == 1 and upright and plain:
        return content, extension
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size = (round(image.width * scale), round(image.height * scale))
    buffer = io.BytesIO()
    image.convert("RGB").resize(size, RESAMPLING).save(
        buffer, "JPEG" if extension == "jpg" else "PNG", quality=JPEG_QUALITY
    )
    return buffer.getvalue(), extension


def measure(contender: Contender, source: Path) -> Measure:
    out = source.with_name("shards")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(_timed, contender, source, out).result()
    shutil.rmtree(out)
    return result


def _timed(contender: Contender, source: Path, out: Path) -> Measure:
    if contender is not ours:
        import_module("webdataset")  # It loads torch, which would count against the loops.
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    contender(source, out)
    # getrusage would give this process the peak of the one that spawned it.
    own_peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak = max(own_peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    return Measure(time.perf_counter() - wall, sum(os.times()[:4]) - cpu, peak / 1024)


def _report(name: str, images: int, runs: list[Measure]) -> Measure:
    median = Measure(*map(statistics.median, zip(*runs, strict=True)))
    walls = [run.wall_seconds for run in runs]
    print(
        f"{name:24}{images:8,}{images / median.wall_seconds:10,.0f}{median.wall_seconds:8.2f}"
        f" ({min(walls):5.2f} to {max(walls):5.2f}){median.cpu_seconds:8.2f}{median.peak_megabytes:9.0f}",
        flush=True,
    )
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-domain", type=int, default=150, help="images a domain (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender (default: %(default)s)")
    arguments = parser.parse_args()
    images = arguments.per_domain * len(KILOBYTES)
    contenders: list[Contender] = [ours, plain_loop, loop_with_our_cleaning]
    print(f"{usable_cores()} cores, load {os.getloadavg()[0]:.1f}; medians of {arguments.repeats} runs")
    print(f"{'':24}{'images':>8}{'images/s':>10}{'wall s':>8}{'':17}{'CPU s':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        usual = write_standins(Path(scratch, "usual"), arguments.per_domain)
        # Taken in turns, so that a change in the machine's load falls on all alike.
        rounds = [[measure(contender, usual) for contender in contenders] for _ in range(arguments.repeats)]
        small, *loops = (
            _report(contender.__name__.replace("_", " "), images, list(runs))
            for contender, runs in zip(contenders, zip(*rounds, strict=True), strict=True)
        )
        tenfold = write_standins(Path(scratch, "tenfold"), 10 * arguments.per_domain)
        large = _report("ours, one run", 10 * images, [measure(ours, tenfold)])
    for name, loop in zip(("the plain loop", "the loop with our cleaning"), loops, strict=True):
        wall, cpu, _ = np.divide(loop, small)
        print(f"Against {name}: {wall:.2f}× in wall time, {cpu:.2f}× in CPU time")
    wall, cpu, memory = np.divide(large, small)
    print(f"Ten times the images: {wall:.1f}× the wall time, {cpu:.1f}× the CPU time, {memory:.2f}× the memory")


if __name__ == "__main__":
    main()
