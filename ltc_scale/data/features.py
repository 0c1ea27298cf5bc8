"""A frozen backbone's features on disk, found by what they were made from: the image, the weights and the size."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ltc_scale.data.reader import ImageSet
from ltc_scale.data.sampler import domain_samplers
from ltc_scale.method.batch import Batch, Features, Layout
from ltc_scale.storage import write_whole

VERSION = 1
"""Part of the folder's name. Raise it when the same image and weights would give other features."""
SCORING_BATCH = 512


class FeatureCache:
    """A folder of files that never change, each named by its own checksum. So any number of jobs may share it."""

    def __init__(self, root: Path, network: nn.Module, settings: object) -> None:
        """`settings` is all else that the features depend on."""
        digest = hashlib.sha256(repr((VERSION, settings)).encode())
        for name, tensor in network.state_dict().items():
            if not tensor.is_floating_point():  # BatchNorm's count of batches, which a saved model does not keep.
                continue
            digest.update(name.encode() + tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        self.folder = root / digest.hexdigest()[:24]

    def find(self, digests: Collection[bytes]) -> dict[bytes, Tensor]:
        """Those that are here. A damaged file is deleted, and its images count as new."""
        found: dict[bytes, Tensor] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            with suppress(OSError):  # Another job may just have deleted it.
                found |= _read(path, digests)
        return found

    def add(self, digests: Sequence[bytes], features: Tensor) -> None:
        content = safetensors.torch.save({"digests": digest_rows(digests), "features": features.cpu()})
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / f"{hashlib.sha256(content).hexdigest()}.safetensors", content)


def _read(path: Path, wanted: Collection[bytes]) -> dict[bytes, Tensor]:
    with suppress(SafetensorError):
        with safe_open(path, "np") as file:
            digests = list(map(bytes, file.get_tensor("digests")))
        if not any(digest in wanted for digest in digests):
            return {}
        if hashlib.sha256(content := path.read_bytes()).hexdigest() == path.stem:
            rows = zip(digests, safetensors.torch.load(content)["features"], strict=True)
            return {digest: row for digest, row in rows if digest in wanted}
    path.unlink()
    return {}


def digest_rows(digests: Sequence[bytes]) -> Tensor:
    return torch.from_numpy(np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 16).copy())


class FeatureSource:
    """Batches of features, in the order in which `ImageSource` would give their images."""

    def __init__(self, stored: Sequence[tuple[ImageSet, Features]], layout: Layout, seed: int) -> None:
        """`stored` begins with each domain's training images, and goes on with any others that will be scored."""
        self.stored, self.layout = stored, layout
        self.domains = [features for _, features in stored[: layout.domains]]
        self.samplers = domain_samplers([images for images, _ in stored], layout, seed)

    def training(self, positions: range) -> Iterator[Batch]:
        shown = self.layout.image_of_row()
        for position in positions:
            drawn = [
                (domain, sampler.rows(position, self.layout.size))
                for domain, sampler in zip(self.domains, self.samplers, strict=False)
            ]
            values, labels = (torch.cat([domain[field][rows] for domain, rows in drawn])[shown] for field in (0, 1))
            yield Batch(values.float(), labels, self.layout)

    def whole(self, images: ImageSet) -> Iterator[Tensor]:
        for known, features in self.stored:
            if (rows := known.rows_of(images)) is not None:
                return in_batches(features, rows)
        raise LookupError("These images did not pass through the backbone.")


def in_batches(features: Features, rows: np.ndarray) -> Iterator[Tensor]:
    return (features.values[part].float() for part in torch.from_numpy(rows).split(SCORING_BATCH) if len(part))
