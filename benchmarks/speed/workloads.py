"""What is trained in a benchmark: a preset, on stand-in images, from a random start."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from harness.standins import IMAGES_PER_DOMAIN, domainnet_shards
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.config.schema import Resolved
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile
from ltc_scale.data.task import Task, open_task
from ltc_scale.distributed.ranks import Ranks

COMMON_SETTINGS = (
    *("model.pretrained=false", "monitoring.port=null", "train.evaluations=1", "train.stop_on_collapse=false"),
    # A real run updates the average once in hundreds of steps, and a run this short would do so in each.
    "train.average=0",
)


def digit_shards(out: Path) -> None:
    """Digits-five's shape: 5 domains, 10 classes, PNGs of 32 px."""
    catalogue, random = Catalogue(), np.random.default_rng(0)
    for domain in ("mnist", "mnist_m", "svhn", "syn", "usps"):
        for number in range(IMAGES_PER_DOMAIN):
            buffer = io.BytesIO()
            Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((32, 32)).save(buffer, "PNG")
            catalogue.add(domain, "train", MemoryFile(buffer.getvalue(), f"{number}.png"), str(number % 10))
    build_shards(catalogue, out, workers=1, quiet=True)


class Workload(NamedTuple):
    preset: str
    settings: tuple[str, ...]
    write_shards: Callable[[Path], None]
    cpu_window: int = 4
    """Steps that are timed together on a CPU."""

    def open(self, scratch: Path, ranks: Ranks, overrides: Sequence[str] = ()) -> tuple[Resolved, Task]:
        shards = scratch / self.write_shards.__name__
        ranks.on_first(lambda: None if shards.exists() else self.write_shards(shards))
        settings = [*COMMON_SETTINGS, *self.settings, f"data.shards={shards}", *overrides]
        config = ranks.together(lambda: resolve(load_config(self.preset, settings), ranks.on_gpu))
        return config, ranks.together(lambda: open_task(config.data.shards, config.data.target, config.data.sources))


WORKLOADS = {
    "resnet101": Workload("domainnet_r101", ("train.batch_per_domain=16",), domainnet_shards),
    "resnet101_x64": Workload("domainnet_r101", ("train.batch_per_domain=64",), domainnet_shards),
    "resnet18": Workload(
        "domainnet_r101",
        ("model.backbone=resnet18", "data.image_size=96", "train.batch_per_domain=16"),
        domainnet_shards,
    ),
    "digits": Workload("digits5", ("train.batch_per_domain=16",), digit_shards, cpu_window=10),
    "digits_small": Workload("digits_small", ("train.batch_per_domain=32",), digit_shards, cpu_window=30),
}


@contextmanager
def scratch_folder(parent: Path, ranks: Ranks) -> Iterator[Path]:
    """One folder for all ranks, so on several nodes `parent` must be shared."""

    def make() -> Path:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="bench-", dir=parent)).absolute()

    folder = ranks.on_first(make)
    try:
        yield folder
        ranks.gather(None)
    finally:
        if ranks.is_first:
            shutil.rmtree(folder)
