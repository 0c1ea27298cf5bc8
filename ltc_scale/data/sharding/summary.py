"""What sharding ends with: a table, notes, and the list of unreadable files."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ltc_scale.data.manifest import UNLABELLED, Manifest, Split
from ltc_scale.data.reader import ImageSet, open_split
from ltc_scale.data.sharding.names import loose_key
from ltc_scale.data.sharding.splits import SplitWriter
from ltc_scale.errors import UserError
from ltc_scale.images.finding import describe_share, limit_share
from ltc_scale.storage import write_whole
from ltc_scale.text import printable, some

HEADINGS = ["domain", "split", "images", "labelled", "classes", "images a class", "MB"]
LIST_FILE = "unreadable.txt"
SHOWN = 10
SHOWN_CLASSES = 70


def summarise(out: Path, manifest: Manifest, notes: list[str]) -> str:
    rows, remarks, sets = [], [], {}
    for domain in manifest.domains:
        for name, split in manifest.splits[domain].items():
            sets[domain, name] = open_split(out, manifest, domain, name)
            labels = sets[domain, name].labels
            counts = np.bincount(labels[labels != UNLABELLED], minlength=len(manifest.classes))
            rows.append([domain, name, *_figures(split, counts[counts > 0])])
            remarks += _remarks(f"{domain} {name}", split, dict(zip(manifest.classes, counts, strict=True)))
    remarks += [*_overlaps(_fingerprints(sets)), *_near_names(manifest.classes)]
    if len(manifest.domains) == 1:
        remarks.append("There is one domain only. Training needs sources and a target.")
    images = sum(split.images for splits in manifest.splits.values() for split in splits.values())
    closing = f"{out} is ready. Images: {images:,}; domains: {len(manifest.domains)}; classes: {len(manifest.classes)}."
    table = tabulate(rows, HEADINGS, "plain", disable_numparse=True, colalign=["left"] * 2 + ["right"] * 5)
    return printable(
        "\n".join([table, "", f"Classes: {some(manifest.classes, SHOWN_CLASSES)}.", *remarks, *notes, closing])
    )


def _figures(split: Split, present: np.ndarray) -> list[str]:
    class_range = f"{present.min():,} to {present.max():,}" if len(present) else "-"
    megabytes = sum(shard.bytes for shard in split.shards) / 1e6
    return [f"{split.images:,}", f"{split.labelled:,}", f"{len(present):,}", class_range, f"{megabytes:,.1f}"]


def _remarks(title: str, split: Split, counts: dict[str, int]) -> list[str]:
    if not split.labelled:
        return []
    remarks = []
    if missing := [name for name, count in counts.items() if not count]:
        remarks.append(f"{title} has no image of {len(missing):,} of the classes: {some(missing)}.")
    if missing and len(missing) == len(counts) - 1:
        remarks.append(f"{title} has one class only. If its label is a placeholder, add --unlabelled DOMAIN.")
    if split.labelled < split.images:
        remarks.append(f"{title} has no label for {split.images - split.labelled:,} of its images.")
    return remarks


def _fingerprints(sets: dict[tuple[str, str], ImageSet]) -> dict[tuple[str, str], np.ndarray]:
    """Equal for equal bytes. Where two splits share a size and CRC, the images are read.

    A PNG holds CRCs of its own, which leaves the CRC of the whole file only 16 bits' worth.
    """
    marks = {key: each.index["size"].astype(np.int64) << 32 | each.index["crc32"] for key, each in sets.items()}
    distinct, counts = np.unique(np.concatenate(list(map(np.unique, marks.values()))), return_counts=True)
    for key, images in sets.items():
        for row in np.flatnonzero(np.isin(marks[key], distinct[counts > 1])):
            marks[key][row] = hash(images.read(np.array([row]))[0])
    return marks


def _overlaps(contents: dict[tuple[str, str], np.ndarray]) -> Iterator[str]:
    """`contents` holds each stored image's fingerprint, by domain and split."""
    domains: dict[str, np.ndarray] = {}
    for (domain, split), images in contents.items():
        domains[domain] = np.union1d(domains.get(domain, images), images)
        if split == "test" and (count := np.isin(images, contents[domain, "train"]).sum()):
            yield f"{domain}: {count:,} of its {len(images):,} test images are also among its train images."
    distinct, counts = np.unique(np.concatenate(list(domains.values())), return_counts=True)
    copies = {domain: np.isin(images, distinct[counts > 1]).sum() for domain, images in domains.items()}
    if shares := [f"{count:,} of {len(domains[domain]):,} in {domain}" for domain, count in copies.items() if count]:
        yield f"Images that another domain has too: {some(shares)}."


def _near_names(classes: list[str]) -> list[str]:
    alike = defaultdict(list)
    for name in classes:
        alike[loose_key(name).removesuffix("s")].append(name)
    pairs = [" and ".join(names) for names in alike.values() if len(names) > 1]
    return [f"Separate classes, though named alike: {some(pairs)}. If they are one, rename them."] if pairs else []


def account_for_unreadable(out: Path, writers: dict[tuple[str, str], SplitWriter], max_percent: float) -> list[str]:
    """List them in `out` and return the note about them, if any; too many are an error."""
    lines = sorted(
        f"{path}: {reason}" for writer in writers.values() for tar in writer.tars for path, reason in tar.unreadable
    )
    if not lines:
        (out / LIST_FILE).unlink(missing_ok=True)
        return []
    write_whole(out / LIST_FILE, "".join(f"{line}\n" for line in lines).encode())
    total = sum(len(writer.samples) for writer in writers.values())
    share = describe_share(len(lines), total)
    listing = "".join(f"\n  {line}" for line in lines[:SHOWN]) + f"\n  The whole list is in {out / LIST_FILE}."
    for (domain, split), writer in writers.items():
        if not any(len(rows) for rows in writer.rows):
            raise UserError(
                f"No {split} image of '{domain}' can be read. Mend or remove them. Unreadable are {share}:{listing}"
            )
    limit_share(len(lines), total, max_percent, listing)
    return [f"Left out as unreadable, {share}:{listing}"]
