"""The Python interface: load a model in one call, and classify images with it."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ltc_scale.data.task import as_domains
from ltc_scale.distributed.devices import device_for_inference
from ltc_scale.errors import UserError, suggest
from ltc_scale.images import FULL_RANGES
from ltc_scale.images.cleaning import clean_image, square, square_of_file
from ltc_scale.inference.classifier import Classifier
from ltc_scale.method.interface import Method
from ltc_scale.method.outside import admit
from ltc_scale.runs.folder import find_model
from ltc_scale.runs.model import ModelCard, read_model

BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**24}
"""A CPU is fastest when a layer's output fits its cache, and a GPU when it has enough work for each kernel."""
MAX_BATCH = 1024

AnyImage = Image.Image | Tensor | str | Path


class Prediction(NamedTuple):
    label: str
    confidence: float


class Model:
    """An image's answer does not depend on the others that it is given with."""

    def __init__(self, card: ModelCard, classifier: Classifier, device: torch.device, domain: str) -> None:
        self.card, self.classifier, self.device = card, classifier, device
        self.ranges = card.pixel_ranges.get(domain, FULL_RANGES)
        self.classes, self.domains, self.image_size = card.classes, card.domains, card.image_size
        self.batch_size = min(MAX_BATCH, max(1, BATCH_PIXELS[device.type] // card.image_size**2))
        self.remembered: dict[bytes, Tensor] = {}
        """Features by digest, of images whose answer would be the same after a pass through the backbone."""
        if domain == card.domains[-1] and (known := classifier.method.remembered()):
            self.remembered = dict(zip(map(bytes, known[0].cpu().numpy()), known[1].float(), strict=True))

    def predict(self, images: AnyImage | Iterable[AnyImage]) -> list[Prediction]:
        """The most likely class of each image: a list of one for a single image."""
        return [best for batch in self._batches(images) for (best,) in self.ranked(self.classifier(batch), 1)]

    def probabilities(self, images: AnyImage | Iterable[AnyImage]) -> Tensor:
        """[images, classes], on the CPU.

        An image is a Pillow image, a file's path, or an RGB tensor [3, H, W] of uint8 or of floats from 0 to 1.
        """
        batches = [self.classifier(batch).cpu() for batch in self._batches(images)]
        return torch.cat(batches) if batches else torch.empty(0, len(self.classes))

    def features(self, images: AnyImage | Iterable[AnyImage]) -> Tensor:
        """The backbone's embeddings [images, d], on the CPU."""
        batches = [self.classifier.features(batch).cpu() for batch in self._batches(images)]
        return torch.cat(batches) if batches else self.features(torch.zeros(3, 1, 1))[:0]

    def ranked(self, probabilities: Tensor, top: int) -> list[list[Prediction]]:
        confidences, numbers = (part.tolist() for part in probabilities.topk(top))
        return [
            [Prediction(self.classes[number], confidence) for number, confidence in zip(*row, strict=True)]
            for row in zip(numbers, confidences, strict=True)
        ]

    def pixels(self, squares: list[np.ndarray]) -> Tensor:
        """The classifier's input from uint8 squares [side, side, 3], which reach a GPU at a quarter of the size."""
        return torch.from_numpy(np.stack(squares)).to(self.device).permute(0, 3, 1, 2) / 255

    def _batches(self, images: AnyImage | Iterable[AnyImage]) -> Iterator[Tensor]:
        is_many = images.ndim == 4 if isinstance(images, Tensor) else isinstance(images, Iterable)
        inputs = map(self._input, images if is_many and not isinstance(images, str) else [images])  # type: ignore
        while batch := list(islice(inputs, self.batch_size)):
            yield torch.cat(batch).contiguous(memory_format=torch.channels_last)

    def _input(self, image: object) -> Tensor:
        if isinstance(image, Tensor):
            pixels = _unit_range(image.detach().to(self.device))[None]
            return F.interpolate(pixels, (self.image_size,) * 2, mode="bilinear", antialias=True)
        if isinstance(image, Image.Image):
            return self.pixels([square(clean_image(image, self.ranges), self.image_size)])
        if not isinstance(image, str | os.PathLike):
            raise UserError(f"Give Pillow images, paths or tensors, not {type(image).__name__}.")
        read = square_of_file(Path(image), self.image_size, self.card.shorter_side, self.ranges)
        if isinstance(read, str):
            raise UserError(f"{image} cannot be read: {read}. Mend it, or leave it out.")
        return self.pixels([read])


def load_model(
    folder: str | Path,
    *,
    device: str | torch.device | None = None,
    domain: str | None = None,
    method: str | type[Method] | None = None,
) -> Model:
    """Load a model folder, or the model of a run's folder.

    `device` is by default a GPU, if there is one that works. `domain` names the domain that the images will come from,
    whose BatchNorm statistics are used: by default the target. `method` is needed for a model of a method from outside
    the package: the class, or its name as MODULE:CLASS.
    """
    chosen = device_for_inference(device)
    own_class = method if isinstance(method, type) and issubclass(method, Method) else None
    if method is not None and not own_class:
        admit(str(method), "`method`")
    card, backbone, trained = read_model(find_model(folder), own_class)
    (name,) = as_domains([domain or card.domains[-1]], card.domains)
    if name not in card.domains:
        raise UserError(f"The model knows no domain '{domain}'. {suggest(name, card.domains)}")
    return Model(card, Classifier(card, backbone, trained, chosen, card.domains.index(name)), chosen, name)


def _unit_range(image: Tensor) -> Tensor:
    if image.ndim != 3 or len(image) != 3 or not image.numel():
        raise UserError(f"A tensor must be [3, H, W] or [B, 3, H, W], and this image is {list(image.shape)}.")
    if image.dtype == torch.uint8:
        return image / 255
    # A little overshoot is what bicubic resizing leaves.
    if not image.is_floating_point() or not ((image - 0.5).abs() <= 0.75).all():
        raise UserError("A tensor must hold uint8, or floats from 0 to 1. Do not normalise it: the model does.")
    return image.float()
