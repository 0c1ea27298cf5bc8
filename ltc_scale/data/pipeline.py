"""The DALI pipeline, from encoded images to batches on the device. It is the same on a CPU and on a GPU."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, pipeline_def, types
from nvidia.dali.pipeline import do_not_convert
from PIL import Image

from ltc_scale.data.augmentation import Views
from ltc_scale.data.reader import ImageSet

READ_AHEAD = 4
MAX_THREADS = 16
LINEAR = types.DALIInterpType.INTERP_LINEAR

Key = TypeVar("Key")


class Encoded(NamedTuple):
    """A batch before it is decoded."""

    images: list[bytes]
    labels: np.ndarray
    image_of_view: np.ndarray | None = None
    """An image is decoded once, however many views show it. They share the crop of its first view."""
    views: Views | None = None


@dataclass(frozen=True)
class Loader:
    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    device: torch.device
    threads: int

    def whole(self, images: ImageSet, size: int) -> Iterator[torch.Tensor]:
        """Images as they are, for scoring, `size` at a time."""
        parts = np.split(np.arange(len(images)), range(size, len(images), size))
        batches = self.batches(lambda rows: Encoded(images.read(rows), images.labels[rows]), parts, size, augment=False)
        return (pixels for pixels, _ in batches) if len(images) else iter(())

    def batches(
        self, read: Callable[[Key], Encoded], keys: Iterable[Key], most_views: int, *, augment: bool
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """For each key, in order: normalised channels-last images [views, 3, side, side], and labels.

        Reading runs ahead of the consumer, and on a GPU decoding does too.
        """
        labels: deque[np.ndarray] = deque()

        def feed() -> Iterator[tuple]:
            for encoded in _read_ahead(read, keys):
                labels.append(encoded.labels)
                yield _inputs(encoded)

        pipeline = self._pipeline(feed(), most_views, augment)
        while True:
            try:
                (images,) = pipeline.run()
            except StopIteration:
                return
            # By way of a list, as torch refuses to pin a tensor made from a NumPy array.
            on_host = torch.tensor(labels.popleft().tolist(), dtype=torch.long, pin_memory=self.device.type == "cuda")
            # The dynamic executor hands its memory over, so this is no copy.
            tensor = torch.from_dlpack(images.as_tensor()).permute(0, 3, 1, 2)
            yield tensor, on_host.to(self.device, non_blocking=True)

    def _pipeline(self, source: Iterator[tuple], most_views: int, augment: bool) -> Pipeline:
        return (_augmenting if augment else _plain)(
            self,
            source,
            batch_size=most_views,
            num_threads=self.threads,
            device_id=self.device.index if self.device.type == "cuda" else None,
            # On a CPU, decoding beside the step would stall all of the step's threads, so the two take turns.
            prefetch_queue_depth=2 if self.device.type == "cuda" else 1,
            exec_dynamic=True,
        )


@pipeline_def
def _plain(loader: Loader, source: Iterator[tuple]) -> Any:
    (encoded,) = fn.external_source(source, num_outputs=1)
    return _normalised(loader, _decoded(loader, encoded), 0)


@pipeline_def(enable_conditionals=True)
def _augmenting(loader: Loader, source: Iterator[tuple]) -> Any:
    """DALI takes each `if` for each view by itself, so a weak view costs none of the strong one's work."""
    encoded, image_of_view, *fields = fn.external_source(source, num_outputs=2 + len(Views._fields))
    views: Any = Views._make(fields)
    crop = {"roi_start": views.crop_corner, "roi_end": views.crop_corner + views.crop_shape, "roi_relative": True}
    images = fn.permute_batch(_decoded(loader, encoded, **crop), indices=image_of_view)
    fold = views.fold.gpu() if loader.device.type == "cuda" else views.fold
    if views.warped:
        images = fn.warp_affine(images, matrix=views.warp, interp_type=LINEAR)
    if views.strong:
        images = fn.coord_transform(images, M=views.colour, T=views.colour_shift, dtype=types.DALIDataType.UINT8)
        images = fn.erase(images, anchor=views.erase_corner, shape=views.erase_shape, normalized=True, fill_value=128.0)
        images = _normalised(loader, math.abs(images - fold), views.mirror)
    else:
        images = _normalised(loader, images, views.mirror)
    return images


@do_not_convert
def _decoded(loader: Loader, encoded: Any, **crop: Any) -> Any:
    """The whole image is decoded and the resize crops it: decoding a region can crash nvImageCodec on a GPU."""
    images = fn.decoders.image(encoded, device="mixed" if loader.device.type == "cuda" else "cpu")
    return fn.resize(images, size=[loader.side, loader.side], interp_type=LINEAR, antialias=True, **crop)


@do_not_convert
def _normalised(loader: Loader, images: Any, mirror: Any) -> Any:
    mean, std = ([255 * value for value in values] for values in (loader.mean, loader.std))
    return fn.crop_mirror_normalize(images, mirror=mirror, mean=mean, std=std, output_layout="HWC")


def _inputs(encoded: Encoded) -> tuple:
    images = [np.frombuffer(image, np.uint8) for image in encoded.images]
    if encoded.views is None or encoded.image_of_view is None:
        return (images,)
    # DALI wants as many inputs as outputs, so a second view's place holds a tiny image until the first is copied.
    images += [np.frombuffer(_placeholder(), np.uint8)] * (len(encoded.image_of_view) - len(images))
    return (images, encoded.image_of_view, *encoded.views)


@cache
def _placeholder() -> bytes:
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "JPEG")
    return buffer.getvalue()


def _read_ahead(read: Callable[[Key], Encoded], keys: Iterable[Key]) -> Iterator[Encoded]:
    with ThreadPoolExecutor(2, "read") as readers:
        waiting: deque[Future[Encoded]] = deque()
        for key in keys:
            waiting.append(readers.submit(read, key))
            if len(waiting) > READ_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
