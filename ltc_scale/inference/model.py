"""The Python interface: load a model in one call, and classify images with it."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights, fuse_linear_bn_weights

from ltc_scale.backbones.domain_norm import DomainBatchNorm, use_domain
from ltc_scale.distributed.devices import device_for_inference
from ltc_scale.errors import UserError, suggest
from ltc_scale.images import PixelRanges
from ltc_scale.images.cleaning import clean_image, square, square_of_file
from ltc_scale.method.interface import Method
from ltc_scale.runs.folder import find_model
from ltc_scale.runs.model import ModelCard, read_model

BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**24}
"""A CPU is fastest when a layer's output fits its cache, and a GPU when it has enough work for each kernel."""
MAX_BATCH = 1024

AnyImage = Image.Image | Tensor | str | Path
FUSERS: dict[type, Callable] = {nn.Conv2d: fuse_conv_bn_weights, nn.Linear: fuse_linear_bn_weights}


class Prediction(NamedTuple):
    label: str
    confidence: float


class Classifier(nn.Module):
    """Maps RGB pixels [B, 3, side, side], from 0 to 1, to probabilities [B, K]. It stays on its first device."""

    def __init__(self, card: ModelCard, backbone: nn.Module, method: Method, device: torch.device) -> None:
        super().__init__()
        fold_batch_norm(backbone)
        self.backbone = backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.method = method.to(device).eval()
        self.mean, self.std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (card.mean, card.std))
        self.predictor = self.method.requires_grad_(False).predictor()
        # As training scores: a CPU stays in float32.
        self.bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def features(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.bf16):
            return self.backbone((pixels - self.mean) / self.std).float()

    def classify(self, features: Tensor) -> Tensor:
        return self.predictor(features)[0].softmax(1)


class Model:
    """An image's answer does not depend on the others that it is given with."""

    def __init__(
        self, card: ModelCard, classifier: Classifier, device: torch.device, ranges: PixelRanges | None = None
    ) -> None:
        self.card, self.classifier, self.device, self.ranges = card, classifier, device, ranges
        self.classes, self.domains, self.image_size = card.classes, card.domains, card.image_size
        self.batch_size = min(MAX_BATCH, max(1, BATCH_PIXELS[device.type] // card.image_size**2))

    def predict(self, images: AnyImage | Iterable[AnyImage]) -> list[Prediction]:
        """The most likely class of each image: a list of one for a single image."""
        return [best for batch in self._batches(images) for (best,) in self.ranked(self.classifier(batch), 1)]

    def probabilities(self, images: AnyImage | Iterable[AnyImage]) -> Tensor:
        """[images, classes], on the CPU.

        An image is a Pillow image, a file's path, or an RGB tensor [3, H, W] of uint8 or of floats from 0 to 1.
        """
        batches = [self.classifier(batch).cpu() for batch in self._batches(images)]
        return torch.cat(batches) if batches else torch.empty(0, len(self.classes))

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


def load_model(folder: str | Path, *, device: str | torch.device | None = None, domain: str | None = None) -> Model:
    """Load a model folder, or the model of a run's folder.

    `device` is by default a GPU, if there is one that works. `domain` names the domain that the images will come from,
    whose BatchNorm statistics are used: by default the target.
    """
    chosen = device_for_inference(device)
    card, backbone, method = read_model(find_model(folder))
    if domain is not None:
        if domain not in card.domains:
            raise UserError(f"The model knows no domain '{domain}'. {suggest(domain, card.domains)}")
        use_domain(backbone, card.domains.index(domain))
    return Model(card, Classifier(card, backbone, method, chosen), chosen)


def _unit_range(image: Tensor) -> Tensor:
    if image.ndim != 3 or len(image) != 3 or not image.numel():
        raise UserError(f"A tensor must be [3, H, W] or [B, 3, H, W], and this image is {list(image.shape)}.")
    if image.dtype == torch.uint8:
        return image / 255
    # A little overshoot is what bicubic resizing leaves.
    if not image.is_floating_point() or not ((image - 0.5).abs() <= 0.75).all():
        raise UserError("A tensor must hold uint8, or floats from 0 to 1. Do not normalise it: the model does.")
    return image.float()


def fold_batch_norm(network: nn.Module) -> None:
    """With fixed statistics, those of the domain in use, BatchNorm is an affine map that the layer before can take."""
    for parent in filter(_chains_its_layers, list(network.modules())):
        for (_, layer), (name, norm) in pairwise(list(parent.named_children())):
            if type(layer) in FUSERS and isinstance(norm, DomainBatchNorm) and norm.weight is not None:
                mean, variance = norm.means[norm.domain], norm.variances[norm.domain]
                fuse = FUSERS[type(layer)]
                layer.weight, layer.bias = fuse(
                    layer.weight, layer.bias, mean, variance, norm.eps, norm.weight, norm.bias
                )
                setattr(parent, name, norm.activation or nn.Identity())


def _chains_its_layers(module: nn.Module) -> bool:
    """Elsewhere, a norm that is listed after a convolution need not be the one reader of its output."""
    return type(module) in (nn.Sequential, ResNet, BasicBlock, Bottleneck)
