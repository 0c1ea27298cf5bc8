"""`evaluate` and `predict` beside a DataLoader loop, and growth at ten times the images: python -m benchmarks.inference

The model has random weights and DomainNet's prototypes, and like the loop it keeps no target images. The images are
stand-ins for DomainNet's. Contenders take turns in one process, on the same files, after a warm-up.
Loading the model and importing are outside the first table's clock.
"""

import argparse
import contextlib
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from harness.standins import CLASSES, KILOBYTES, write_standins
from ltc_scale import cli
from ltc_scale.backbones.build import build_backbone
from ltc_scale.backbones.domain_norm import split_batch_norm
from ltc_scale.config.schema import Config
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import ImageSet, open_split
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.distributed.devices import find_gpus
from ltc_scale.host import usable_cores
from ltc_scale.images.finding import list_images
from ltc_scale.inference.evaluation import confusion_on
from ltc_scale.inference.model import Model, load_model
from ltc_scale.inference.prediction import write_predictions
from ltc_scale.method.ltc.head import LtCHead
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.folder import RunFolder
from ltc_scale.runs.history import HistorySink, Record
from ltc_scale.runs.model import ModelCard, read_model, save_model

LOOP_BATCH = 64
CORES = usable_cores()

Work = Callable[[], object]


class Pictures(Dataset):
    def __init__(self, images: list[str] | ImageSet, card: ModelCard) -> None:
        self.images, size = images, (card.image_size, card.image_size)
        steps = [transforms.Resize(size), transforms.ToTensor(), transforms.Normalize(card.mean, card.std)]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> Tensor:
        file = self.images[row] if isinstance(self.images, list) else io.BytesIO(*self.images.read(np.array([row])))
        return self.transform(Image.open(file).convert("RGB"))


@torch.no_grad()
def plain_loop(backbone: nn.Module, head: LtCHead, pictures: Pictures, device: torch.device) -> list[int]:
    """In our precision and channels-last, with the graph computed once, a worker on each core and pinned memory."""
    on_gpu, knowledge, labels = device.type == "cuda", head.knowledge(), []
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    for batch in DataLoader(pictures, LOOP_BATCH, num_workers=CORES, pin_memory=on_gpu):
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            features = backbone(batch.to(device, non_blocking=True, memory_format=torch.channels_last))
        labels.append(head(features.float(), knowledge).argmax(1))
    return torch.cat(labels).tolist()


def stand_in_run(folder: Path, shards: Path, backbone: str, side: int, steps: int) -> Path:
    """A run's folder with random weights, a prototype for every node, and a history of `steps` lines."""
    config = Config(method=MethodSettings(target_graph=False))
    manifest, built = Manifest.load(shards), build_backbone(backbone, side)
    domains, classes = manifest.domains, len(manifest.classes)
    config.data.shards, config.data.sources, config.data.target = shards, domains[:-1], domains[-1]
    shares, nodes = [1] * len(domains), torch.arange(len(domains) * classes)
    split_batch_norm(built.network, shares)
    head = LtCHead(built.features, classes, len(domains))
    head.learn(torch.rand(len(nodes), built.features), nodes // classes, nodes % classes)
    sizes = {"image_size": side, "shorter_side": manifest.shorter_side, "norm_shares": shares}
    names = {"classes": manifest.classes, "domains": domains, "backbone": backbone, "method": config.method}
    folder.mkdir()
    card = ModelCard.model_validate(sizes | names | {"mean": built.mean, "std": built.std})
    save_model(RunFolder(folder).model, card, built.network, head)
    RunCard(data_checksum=manifest.checksum(), config=config).save(folder)
    history = HistorySink(RunFolder(folder).metrics, 0)
    for step in range(1, steps + 1):
        history.write(Record(step=step, progress=0, time=0, learning_rate=0, skipped_steps=0, loss=1 / step))
    # The report only prints these.
    counts = dict.fromkeys(["seed", "target_images", "target_score", "skipped_steps", "resumed_from", "ranks"], 0)
    absent = dict.fromkeys(["target_accuracy", "images_per_second", "neighbour_weight", "own_class_share"])
    facts = {"method": "ltc", "target": domains[-1], "uses_target_labels": False, "device": "none", "steps": steps}
    empty = {"source_accuracy": {}, "graph_nodes": len(nodes), "graph_digests": []}
    Result.model_validate({**counts, **absent, **facts, **empty}).save(folder)
    return folder


def clock(work: Work) -> tuple[float, float]:
    """Wall and CPU seconds, with those of worker processes."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work()
    return time.perf_counter() - wall, sum(os.times()[:4]) - cpu


def race(name: str, ours: Work, loop: Work, images: int, repeats: int) -> None:
    _, *rounds = [(clock(ours), clock(loop)) for _ in range(1 + repeats)]
    medians = np.median(rounds, axis=0)
    for contender, runs, (wall, cpu) in zip((name, "DataLoader loop"), zip(*rounds, strict=True), medians, strict=True):
        spread = f"({images / max(runs)[0]:,.0f} to {images / min(runs)[0]:,.0f})"
        print(f"{contender:18}{images / wall:9,.0f} {spread:20}{1000 * cpu / images:8.2f}")
    wall, cpu = medians[1] / medians[0]
    print(f"{name} is {wall:.2f}× as fast in wall time, {cpu:.2f}× in CPU time\n", flush=True)


def compare(model: Model, run: Path, files: list[str], stored: ImageSet, repeats: int) -> None:
    card, backbone, method = read_model(RunFolder(run).model)
    head = method.head
    backbone.to(model.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    assert isinstance(head, LtCHead)
    loop = partial(plain_loop, backbone, head.to(model.device), device=model.device)
    print(f"{'':18}{'images/s':>9}{'':13}CPU ms an image")
    predict = partial(write_predictions, model, files, io.BytesIO(), 1, 0, None)
    race("predict", predict, partial(loop, Pictures(files, card)), len(files), repeats)
    evaluate = partial(confusion_on, model, stored, card.classes)
    race("evaluate", evaluate, partial(loop, Pictures(stored, card)), len(stored), repeats)


def growth(name: str, usual: list[object], tenfold: list[object], repeats: int) -> None:
    """Of whole commands, loading the model included."""

    def command(words: list[object]) -> None:
        if cli.main([name, *map(str, words)]):
            raise RuntimeError(f"ltc-scale {name} failed")

    small, large = (
        [statistics.median(times) for times in zip(*(clock(partial(command, words)) for _ in range(runs)), strict=True)]
        for words, runs in ((usual, repeats), (tenfold, 1))
    )
    print(f"{name:8} {small[0]:.1f} s, and {large[0]:.1f} s at ten times: {large[1] / small[1]:.1f}× the CPU time")


def main() -> None:
    gpu = bool(find_gpus().usable)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet101" if gpu else "resnet18", help="default: %(default)s")
    parser.add_argument("--side", type=int, default=224 if gpu else 96, help="pixels (default: %(default)s)")
    parser.add_argument("--per-domain", type=int, default=2000 if gpu else 60, help="from 59 (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender (default: %(default)s)")
    arguments = parser.parse_args()
    count, repeats = arguments.per_domain, arguments.repeats
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        images, shards = write_standins(scratch / "images", count), scratch / "shards"
        manifest = build_shards(images, shards, quiet=True)
        run = stand_in_run(scratch / "run", shards, arguments.backbone, arguments.side, 1000)
        model, files = load_model(run), list_images([images])
        device = torch.cuda.get_device_name() if gpu else "CPU"
        print(f"{arguments.backbone} at {arguments.side} px, {len(KILOBYTES)} × {CLASSES} prototypes")
        print(f"{device}, {CORES} cores, load {os.getloadavg()[0]:.1f}; {len(files):,} images, medians of {repeats}\n")
        compare(model, run, files, all_domains(shards, manifest), repeats)

        out = ["--out", scratch / "labels.csv"]
        growth("predict", [run, images, *out], [run, *[images] * 10, *out], 1)
        # Ten times the target's images and ten times the history, in shards of their own.
        large = write_standins(scratch / "more", 10 * count)
        build_shards(large, scratch / "more-shards", quiet=True)
        long = stand_in_run(scratch / "long", scratch / "more-shards", arguments.backbone, arguments.side, 10_000)
        out = ["--out", scratch / "report.html", "--images", 100_000]
        growth("report", [run, *out], [long, *out], repeats)


def all_domains(shards: Path, manifest: Manifest) -> ImageSet:
    """As one set, for the mix of formats and sizes."""
    tars: list[Path] = []
    indices = []
    for domain in manifest.domains:
        images = open_split(shards, manifest, domain, "train")
        indices.append(images.index.copy())
        indices[-1]["shard"] += len(tars)
        tars += images.tars
    return ImageSet(tars, np.concatenate(indices))


if __name__ == "__main__":
    main()
