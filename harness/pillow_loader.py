"""The baselines' batches: a DataLoader and Pillow, on the trainer's own images and augmentation parameters."""

import io
import sys
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image, ImageChops
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ltc_scale.data.augmentation import Views
from ltc_scale.data.source import ImageSource
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.method.batch import Batch

BILINEAR = Image.Resampling.BILINEAR


class PillowBatches(Dataset):
    """By position: bytes [views, side, side, 3], and labels."""

    def __init__(self, source: ImageSource) -> None:
        self.source = source

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        encoded = self.source.read(position)
        assert encoded.views is not None and encoded.image_of_view is not None
        views = [Views(*row) for row in zip(*encoded.views, strict=True)]
        crops = [
            _crop(image, view, self.source.loader.side) for image, view in zip(encoded.images, views, strict=False)
        ]
        pixels = [_augmented(crops[image], view) for image, view in zip(encoded.image_of_view, views, strict=True)]
        return torch.from_numpy(np.stack(pixels)), torch.tensor(encoded.labels, dtype=torch.long)


def pillow_batches(source: ImageSource, ranks: Ranks, *, pinned: bool) -> Iterator[Batch]:
    """Endless. Bytes cross to the device and are normalised there."""
    mean, std = (255 * torch.tensor(values, device=ranks.device) for values in (source.loader.mean, source.loader.std))
    loader = DataLoader(
        PillowBatches(source),
        batch_size=None,
        sampler=range(ranks.rank * source.layout.size, sys.maxsize, ranks.world * source.layout.size),
        num_workers=ranks.cores,
        pin_memory=pinned and ranks.on_gpu,
        multiprocessing_context="fork",
    )
    for pixels, labels in loader:
        images = (pixels.to(ranks.device, non_blocking=True) - mean).div_(std)
        yield Batch(images.permute(0, 3, 1, 2), labels.to(ranks.device, non_blocking=True), source.layout)


def _crop(encoded: bytes, view: Views, side: int) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(encoded))
    if image.mode != "RGB":
        image = image.convert("RGB")
    (top, left), (bottom, right) = np.cumsum([view.crop_corner, view.crop_shape], 0).clip(max=1) * image.size[::-1]
    return image.resize((side, side), BILINEAR, (left, top, right, bottom))


def _augmented(image: Image.Image, view: Views) -> np.ndarray:
    if view.warped:
        image = image.transform(image.size, Image.Transform.AFFINE, view.warp.ravel().tolist(), BILINEAR)
    if view.strong:
        image = image.convert("RGB", tuple(np.column_stack([view.colour, view.colour_shift]).ravel().tolist()))
        top, left, bottom, right = image.width * np.append(view.erase_corner, view.erase_corner + view.erase_shape)
        image.paste((128, 128, 128), (int(left), int(top), int(right), int(bottom)))
    if view.fold.any():
        image = ImageChops.difference(
            image, Image.new("RGB", image.size, tuple(map(round, view.fold.ravel().tolist())))
        )
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.mirror else image)
