"""The DALI pipeline, from orders to batches on the device. It is the same on a CPU and on a GPU."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, types
from PIL import Image

from ltc_scale.data.augmentation import Views
from ltc_scale.data.orders import Order

READ_AHEAD = 4
LINEAR = types.DALIInterpType.INTERP_LINEAR

Key = TypeVar("Key")


class Batch(NamedTuple):
    images: torch.Tensor
    """[views, 3, side, side], normalised, channels last."""
    labels: torch.Tensor


@dataclass(frozen=True)
class Loader:
    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    device: torch.device
    threads: int

    def batches(
        self, order_at: Callable[[Key], Order], keys: Iterable[Key], most_views: int, *, augment: bool
    ) -> Iterator[Batch]:
        """A batch for each key, in order. Reading and decoding run ahead of the consumer, on threads of their own."""
        labels: deque[np.ndarray] = deque()

        def feed() -> Iterator[tuple]:
            for order in _read_ahead(order_at, keys):
                labels.append(order.labels)
                yield _inputs(order)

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
            yield Batch(tensor, on_host.to(self.device, non_blocking=True))

    def _pipeline(self, source: Iterator[tuple], most_views: int, augment: bool) -> Pipeline:
        on_gpu = self.device.type == "cuda"
        pipeline = Pipeline(
            batch_size=most_views,
            num_threads=self.threads,
            device_id=self.device.index if on_gpu else None,
            prefetch_queue_depth=2,
            exec_dynamic=True,
        )
        decoder = "mixed" if on_gpu else "cpu"
        with pipeline:
            encoded, *plan = fn.external_source(source, num_outputs=2 + len(Views._fields) if augment else 1)
            if augment:
                views: Any = Views._make(plan[1:])
                crops = fn.decoders.image_slice(encoded, views.crop_corner, views.crop_shape, device=decoder)
                images, mirror = _strong(fn.permute_batch(self._resized(crops), indices=plan[0]), views), views.mirror
            else:
                images, mirror = self._resized(fn.decoders.image(encoded, device=decoder)), 0
            mean, std = ([255 * value for value in values] for values in (self.mean, self.std))
            images = fn.crop_mirror_normalize(images, mirror=mirror, mean=mean, std=std, output_layout="HWC")
            pipeline.set_outputs(images)
        return pipeline

    def _resized(self, images: Any) -> Any:
        return fn.resize(images, size=[self.side, self.side], interp_type=LINEAR, antialias=True)


def _strong(images: Any, views: Any) -> Any:
    """On a weak view, the parameters make each of these do nothing."""
    images = fn.warp_affine(images, matrix=views.warp, interp_type=LINEAR)
    images = fn.coord_transform(images, M=views.colour, T=views.colour_shift, dtype=types.DALIDataType.UINT8)
    images = fn.erase(images, anchor=views.erase_corner, shape=views.erase_shape, normalized=True, fill_value=128.0)
    return math.abs(images - (views.fold.gpu() if images.device == "gpu" else views.fold))


def _inputs(order: Order) -> tuple:
    images = [np.frombuffer(image, np.uint8) for image in order.images]
    if order.views is None or order.image_of_view is None:
        return (images,)
    # DALI wants as many inputs as outputs, so a second view's place holds a tiny image until the first is copied.
    images += [np.frombuffer(_placeholder(), np.uint8)] * (len(order.image_of_view) - len(images))
    return (images, order.image_of_view, *order.views)


@cache
def _placeholder() -> bytes:
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "JPEG")
    return buffer.getvalue()


def _read_ahead(order_at: Callable[[Key], Order], keys: Iterable[Key]) -> Iterator[Order]:
    with ThreadPoolExecutor(2, "read") as readers:
        waiting: deque[Future[Order]] = deque()
        for key in keys:
            waiting.append(readers.submit(order_at, key))
            if len(waiting) > READ_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
