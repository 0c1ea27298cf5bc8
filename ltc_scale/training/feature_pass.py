"""The one pass of images through a frozen backbone. Ranks share the images, and all end with all the features."""

import copy
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ltc_scale.backbones.build import Backbone
from ltc_scale.config.schema import Resolved
from ltc_scale.data.features import FeatureCache, digest_rows
from ltc_scale.data.pipeline import Loader
from ltc_scale.data.reader import ImageSet
from ltc_scale.distributed.launchers import Stopped, StopRequest
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import UserError
from ltc_scale.method.batch import Features
from ltc_scale.progress import Progress
from ltc_scale.storage import cache_folder
from ltc_scale.training.fast_path.acceleration import compile_backbone
from ltc_scale.training.learner import autocast, choose_precision

SAVE_EVERY_SECONDS = 10
BATCH_PIXELS = {"cpu": 2**19, "cuda": 2**24}


class FeaturePass:
    def __init__(
        self,
        config: Resolved,
        backbone: Backbone,
        loader: Loader,
        ranks: Ranks,
        beat: Callable[[], None],
        stop: StopRequest | None,
    ) -> None:
        """Only the first rank's `backbone` needs the weights."""
        self.loader, self.ranks, self.beat, self.width = loader, ranks, beat, backbone.features
        self.stop_signal = lambda: stop.signal if stop else 0
        self.network = copy.deepcopy(backbone.network).to(ranks.device).eval().requires_grad_(False)
        ranks.copy_from_first(self.network.state_dict().values())
        self.precision = choose_precision(config.train.precision, ranks)
        made_with = (config.model.backbone, loader.side, self.precision, ranks.device.type)
        self.cache = FeatureCache(config.data.features or cache_folder("features"), self.network, made_with)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dtype = torch.float32
        if self.precision == "bf16" and not ranks.on_gpu:
            # Autocast would convert the weights for each batch, and fused attention is slow on a CPU in bfloat16.
            self.network.to(dtype := torch.bfloat16)
            self.dtype, self.precision = dtype, "float32"
            for layer in self.network.modules():
                if hasattr(layer, "fused_attn"):
                    layer.fused_attn = False  # type: ignore[assignment]
        if config.train.compile is True:
            compile_backbone(self.network)

    def __call__(self, sets: Sequence[ImageSet]) -> list[Features]:
        ranks = self.ranks
        own = [images.select(slice(ranks.rank, None, ranks.world)) for images in sets]
        digests = ranks.together(lambda: [images.digests() for images in own])
        found = self.cache.find({digest for part in digests for digest in part})
        total, new = sum(map(len, sets)), sum(ranks.gather(sum(d not in found for part in digests for d in part)))
        if ranks.is_first:
            print(f"features {total:,} images, {total - new:,} of them in {self.cache.folder.parent}", flush=True)
        quiet = not (ranks.is_first and new)
        with Progress(quiet).bar("Through the backbone", new // ranks.world) as bar:
            ranks.together(lambda: [self._add_new(*pair, found, bar.update) for pair in zip(own, digests, strict=True)])
        if signals := set(ranks.gather(self.stop_signal())) - {0}:
            raise Stopped(signals, "in the pass through the backbone")
        return [
            features_of_all_ranks(images, part, [found[digest] for digest in part], self.width, ranks)
            for images, part in zip(sets, digests, strict=True)
        ]

    @torch.no_grad()
    def _add_new(self, images: ImageSet, digests: list[bytes], found: dict[bytes, Tensor], advance: Callable) -> None:
        row_of = {digest: row for row, digest in enumerate(digests) if digest not in found}
        waiting, batches, saved_at = list(row_of), [], time.monotonic()
        size = max(1, BATCH_PIXELS[self.ranks.device.type] // self.loader.side**2)
        for pixels in self.loader.whole(images.select(np.array(list(row_of.values()), int)), size):
            if self.stop_signal():
                return
            with autocast(self.precision, pixels.device):
                batches.append(self.network(pixels.to(self.dtype)).half())
            advance(len(pixels))
            self.beat()
            count = sum(map(len, batches))
            if count == len(waiting) or time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                if not (features := torch.cat(batches).cpu()).isfinite().all():
                    raise UserError(
                        "The backbone's features are not finite. Check its weights, or set train.precision=float32."
                    )
                self._save(waiting[:count], features)
                found.update(zip(waiting, features, strict=False))
                waiting, batches, saved_at = waiting[count:], [], time.monotonic()

    def _save(self, digests: list[bytes], features: Tensor) -> None:
        try:
            self.cache.add(digests, features)
        except OSError as error:
            raise UserError(
                f"Features could not be stored in {self.cache.folder.parent}: {error.strerror}. Make room, or give "
                "another folder as data.features."
            ) from None


def features_of_all_ranks(
    images: ImageSet, digests: list[bytes], rows: Sequence[Tensor], width: int, ranks: Ranks
) -> Features:
    """Each rank brings those of every `world`th image, from its own number on."""
    device, own = ranks.device, slice(ranks.rank, None, ranks.world)
    values = torch.zeros(len(images), width, dtype=torch.half, device=device)
    all_digests = torch.zeros(len(images), 16, dtype=torch.uint8, device=device)
    if digests:
        values[own], all_digests[own] = torch.stack(list(rows)), digest_rows(digests)
    labels = torch.from_numpy(images.labels.astype(np.int64)).to(device)
    return Features(ranks.sum(values), labels, ranks.sum(all_digests))
