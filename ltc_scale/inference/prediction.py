"""From image files to CSV rows, a batch at a time."""

import sys
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.errors import UserError, note
from ltc_scale.images import PixelRanges
from ltc_scale.images.cleaning import UnreadableImageError, image_digest, image_to_store, square_of_file
from ltc_scale.images.finding import describe_share, limit_share
from ltc_scale.images.workers import Workers
from ltc_scale.inference.model import Model
from ltc_scale.runs.model import ModelCard
from ltc_scale.text import csv_line, path_cell, printable

_REMEMBERED: set[bytes] = set()
"""The workers inherit it as they fork, which spares sending it with each task."""


def write_predictions(
    model: Model,
    files: list[str],
    out: BinaryIO,
    top: int,
    max_unreadable: float,
    workers: int | None,
    min_confidence: float = 0,
) -> int:
    """Returns the number of rows. Unreadable files are named on standard error as they are met."""
    top, rows = min(top, len(model.classes)), 0
    further = [f"{column}_{rank}" for rank in range(2, top + 1) for column in ("label", "confidence")]
    out.write(csv_line(["path", "label", "confidence", *further]))
    with closing(_readable(model, files, workers, progress=not out.isatty())) as readable:
        while batch := list(islice(readable, model.batch_size)):
            probabilities = model.classifier.classify(_features(model, [read for _, read in batch]))
            for (path, _), ranking in zip(batch, model.ranked(probabilities, top), strict=True):
                cells = [cell for label, confidence in ranking for cell in (label, f"{confidence:.4f}")]
                if float(cells[1]) < min_confidence:
                    cells[0] = ""
                out.write(csv_line([path_cell(path), *cells]))
            out.flush()
            rows += len(batch)
    if not rows:
        raise UserError("No file could be read. Mend those named above, or give others.")
    limit_share(len(files) - rows, len(files), max_unreadable, " they are named above.")
    if rows < len(files):
        note(f"Left out as unreadable: {describe_share(len(files) - rows, len(files))}.")
    return rows


def _features(model: Model, images: list[np.ndarray | bytes]) -> Tensor:
    squares = [image for image in images if not isinstance(image, bytes)]
    computed = iter(model.classifier.features(model.pixels(squares)) if squares else ())
    return torch.stack([model.remembered[image] if isinstance(image, bytes) else next(computed) for image in images])


def _square_or_digest(path: str, card: ModelCard, ranges: PixelRanges) -> np.ndarray | bytes | str:
    """An image that the model remembers is known by the bytes that `shard` would store for it."""
    if _REMEMBERED:
        with suppress(UnreadableImageError):
            digest = image_digest(image_to_store(DiskFile(Path(), path).read(), card.shorter_side, ranges).content)
            if digest in _REMEMBERED:
                return digest
    return square_of_file(path, card.image_size, card.shorter_side, ranges)


def _readable(
    model: Model, files: list[str], workers: int | None, progress: bool
) -> Generator[tuple[str, np.ndarray | bytes], None, None]:
    """Processes decode, as threads would keep the interpreter from launching a GPU's kernels."""
    decode = partial(_square_or_digest, card=model.card, ranges=model.ranges)
    _REMEMBERED.clear()
    _REMEMBERED.update(model.remembered)
    with closing(Workers(workers)) as pool:
        shown = tqdm(files, unit=" images", leave=False, disable=None if progress else True)
        for path, read in zip(shown, pool.map(decode, files), strict=True):
            if isinstance(read, str):
                tqdm.write(f"Unreadable: {printable(path)}: {read}", file=sys.stderr)
            else:
                yield path, read
