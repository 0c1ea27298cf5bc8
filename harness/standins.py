"""Stand-ins for DomainNet's images: its layout, formats and mean file sizes, with pictures that show nothing.

They serve to measure speed and to exercise the full graph. No accuracy can be learnt from them.
"""

import argparse
import io
from collections import Counter
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.sources.lists import read_list
from ltc_scale.errors import UserError

KILOBYTES = {"clipart": 26, "infograph": 82, "painting": 49, "quickdraw": 2.7, "real": 35, "sketch": 37}
"""The mean size of a file in each of DomainNet's domains."""
CLASSES = 345
POOL = 32
"""Distinct images in a domain. The other files are hard links to these."""

# Assumed, as only the mean file sizes are known: a usual JPEG's density, and a log-normal spread of areas.
BITS_PER_PIXEL = 1.5
AREA_SIGMA = 0.7
DRAWING_SIDE = 300
IMAGES_PER_DOMAIN = 64


class Line(NamedTuple):
    path: str
    label: str | None


def write_standins(
    folder: Path, train_per_domain: int | None = None, test_per_domain: int | None = None, *, lists: Path | None = None
) -> Path:
    """Write DOMAIN/CLASS/IMAGE beside DOMAIN_{train,test}.txt, ready for `build_shards`, and return `folder`.

    With `lists`, a folder of DomainNet's lists, the counts cut each list short, evenly over the classes; None keeps it
    whole. Without, the layout is generated: all 345 classes appear from 59 training images a domain.
    """
    if lists is None and not train_per_domain:
        raise UserError("Give the number of training images a domain, or a folder of DomainNet's lists.")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Give a new folder.")
    for number, domain in enumerate(KILOBYTES):
        pool, originals = _pool(domain, np.random.default_rng(number)), list[Path]()
        for split, count in (("train", train_per_domain), ("test", test_per_domain)):
            lines = _listed(lists, domain, split, count) if lists else _generated(number, domain, split, count or 0)
            for position, line in enumerate(lines):
                path = folder / line.path
                path.parent.mkdir(parents=True, exist_ok=True)
                if len(originals) < POOL:
                    path.write_bytes(pool[len(originals)])
                    originals.append(path)
                else:
                    path.hardlink_to(originals[position % POOL])
            if lines:
                (folder / f"{domain}_{split}.txt").write_text("".join(f"{path} {label}\n" for path, label in lines))
    return folder


def domainnet_shards(out: Path) -> None:
    build_shards(write_standins(out.with_suffix(".images"), IMAGES_PER_DOMAIN), out, quiet=True)


def _generated(domain_number: int, domain: str, split: str, count: int) -> list[Line]:
    suffix = "png" if domain == "quickdraw" else "jpg"
    # Each domain goes on where the last stopped, but all have class 0: sharding refuses domains with none in common.
    labels = sorted((domain_number * (count - 1) + image) % CLASSES if image else 0 for image in range(count))
    return [
        Line(f"{domain}/class_{label:03d}/{domain}_{split}_{image:06d}.{suffix}", str(label))
        for image, label in enumerate(labels)
    ]


def _listed(lists: Path, domain: str, split: str, count: int | None) -> list[Line]:
    source = lists / f"{domain}_{split}.txt"
    if split == "train" and not source.exists():
        # DomainNet has seven training images to three test images.
        test = _listed(lists, domain, "test", None)
        lines = []
        for image in range(len(test) * 7 // 3):
            path, label = test[image * 3 // 7]
            folder, _, name = path.rpartition("/")
            lines.append(Line(f"{folder}/train{image}_{name}", label))
    elif source.exists():
        lines = list(map(Line, *read_list(source)[:2]))
    else:
        raise UserError(f"There is no {source}. Give a folder that holds all six of DomainNet's test lists.")
    if strays := [path for path, _ in lines if not path.startswith(f"{domain}/") or "/../" in path]:
        raise UserError(f"{source} names {strays[0]}, which is outside {domain}/. Give DomainNet's own lists.")
    return _evenly(lines, count)


def _evenly(lines: list[Line], count: int | None) -> list[Line]:
    """Every class's first image, then every class's second, and so on, in the list's order."""
    seen: Counter[str | None] = Counter()
    ranked = []
    for position, line in enumerate(lines):
        seen[line.label] += 1
        ranked.append((seen[line.label], position))
    return [lines[position] for position in sorted(position for _, position in sorted(ranked)[:count])]


def _pool(domain: str, random: np.random.Generator) -> list[bytes]:
    mean_bytes = KILOBYTES[domain] * 1000
    shares = np.exp([AREA_SIGMA * NormalDist().inv_cdf((rank + 0.5) / POOL) for rank in random.permutation(POOL)])
    if domain == "quickdraw":
        return [_drawing(mean_bytes, random) for _ in range(POOL)]
    return [_picture(mean_bytes * share / shares.mean(), random) for share in shares]


def _picture(size: float, random: np.random.Generator) -> bytes:
    """Smooth colours under a grain, at the JPEG quality that comes nearest to `size` bytes."""
    area, aspect = size * 8 / BITS_PER_PIXEL, random.choice([2 / 3, 3 / 4, 1, 4 / 3, 3 / 2])
    width, height = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
    colours = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
    grain = Image.fromarray(random.integers(0, 256, (height // 2, width // 2), np.uint8)).convert("RGB")
    colours, grain = (layer.resize((width, height), Image.Resampling.BILINEAR) for layer in (colours, grain))
    image = Image.blend(colours, grain, 0.2)
    files = (_encoded(image, "JPEG", quality=quality) for quality in range(76, 88, 2))
    return min(files, key=lambda file: abs(len(file) - size))


def _drawing(size: float, random: np.random.Generator) -> bytes:
    """Black strokes on white, added until the PNG has about `size` bytes."""
    image = Image.new("RGB", (DRAWING_SIDE, DRAWING_SIDE), "white")
    while len(file := _encoded(image, "PNG")) < 0.92 * size:
        stroke = random.integers(60, DRAWING_SIDE - 60, 2) + random.integers(-30, 31, (10, 2)).cumsum(axis=0)
        ImageDraw.Draw(image).line(stroke.ravel().tolist(), "black", width=3)
    return file


def _encoded(image: Image.Image, file_format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--train", type=int, help="training images a domain (default with --lists: all)")
    parser.add_argument("--test", type=int, help="test images a domain (default: all with --lists, else none)")
    parser.add_argument("--lists", type=Path, help="a folder of DomainNet's lists; missing train lists are derived")
    arguments = parser.parse_args()
    try:
        write_standins(arguments.folder, arguments.train, arguments.test, lists=arguments.lists)
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
