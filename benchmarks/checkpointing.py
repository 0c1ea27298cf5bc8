"""How long a checkpoint of ResNet-101 on DomainNet holds up training: python -m benchmarks.checkpointing [FOLDER]

Training waits for a copy to host memory, and a thread does the rest. The processor time of both is what training
loses on a machine with no core to spare.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from ltc_scale.backbones.build import build_backbone
from ltc_scale.config.automatic import resolve
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.distributed.devices import device_for_inference, device_name
from ltc_scale.runs.checkpoints import CheckpointCard, Checkpoints, Cursor
from ltc_scale.training.learner import Learner, batch_layout

CLASSES, DOMAINS, SAVES = 345, 6, 7


def training_state(config: Resolved, device: torch.device) -> dict[str, Tensor]:
    """The live model, and three more tensors for each weight: its average and Adam's two moments."""
    learner = Learner(build_backbone("resnet101", 224), CLASSES, batch_layout(config, DOMAINS), config, "float32")
    learner.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    copies = {f"{n}.{name}": weight.detach().clone() for n in range(3) for name, weight in learner.named_parameters()}
    return learner.state_dict() | copies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="on the disk to be measured")
    config, device = resolve(Config(), gpu=True), device_for_inference(None)
    tensors, copying, in_all, processor = training_state(config, device), [], [], []
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        checkpoints = Checkpoints(Path(folder), config.train)
        for step in range(SAVES):
            start, used = time.perf_counter(), time.process_time()
            checkpoints.save(CheckpointCard(cursor=Cursor(step=step)), tensors)
            copying.append(time.perf_counter() - start)
            checkpoints.wait()
            in_all.append(time.perf_counter() - start)
            processor.append(time.process_time() - used)
    interval = 60 * config.train.checkpoint_minutes
    print(f"{sum(t.nbytes for t in tensors.values()) / 1e6:,.0f} MB from {device_name(device)}, {SAVES} saves")
    for name, seconds in [("training waits", copying), ("processor time", processor), ("until it is whole", in_all)]:
        median, spread = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: {median:.2f} s ({spread}), {median / interval:.2%} of the default {interval:.0f} s")


if __name__ == "__main__":
    main()
