"""The table and notes with which sharding ends."""

from pathlib import Path

import numpy as np

from ltc_scale.data.manifest import UNLABELLED, Manifest, Split
from ltc_scale.data.sharding.catalogue import printable, some

HEADINGS = ["domain", "split", "images", "labelled", "classes", "images a class", "MB"]


def summarise(out: Path, manifest: Manifest, notes: list[str]) -> str:
    rows, remarks = [HEADINGS], []
    for domain in manifest.domains:
        for name, split in manifest.splits[domain].items():
            labels = np.load(out / split.index.path)["label"]
            counts = np.bincount(labels[labels != UNLABELLED], minlength=len(manifest.classes))
            rows.append([domain, name, *_figures(split, counts[counts > 0])])
            remarks += _remarks(f"{domain} {name}", split, dict(zip(manifest.classes, counts, strict=True)))
    if len(manifest.domains) == 1:
        remarks.append("There is one domain only. Training needs sources and a target.")
    images = sum(split.images for splits in manifest.splits.values() for split in splits.values())
    closing = f"{out} is ready. Images: {images:,}; domains: {len(manifest.domains)}; classes: {len(manifest.classes)}."
    return printable("\n".join([*_aligned(rows), "", *remarks, *notes, closing]))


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


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>>", widths, strict=True))
        for row in rows
    ]
