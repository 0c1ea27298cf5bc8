"""The graph head at DomainNet's size beside its dense, literal form: python -m benchmarks.graph_head

Prototypes, graph, GCN and all losses, forward and backward, at 2,070 nodes of 2,048 features.
"""

import argparse
import copy
import sys
from itertools import repeat

import torch
from torch import Tensor

from benchmarks.speed.results import BENCH_FILE, measured_step_seconds
from benchmarks.speed.stopwatch import Stopwatch
from harness.dense_head import DenseHead
from ltc_scale.distributed.devices import device_name, find_gpus
from ltc_scale.host import keep_freed_memory
from ltc_scale.method.batch import Batch, Layout
from ltc_scale.method.ltc.head import LtCHead
from ltc_scale.method.ltc.method import LtC
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.training.fast_path.acceleration import CapturedStep

DOMAINS, CLASSES, FEATURES, PER_DOMAIN = 6, 345, 2048, 16
TOLERANCE = 1e-3


def methods_and_batch(device: torch.device) -> tuple[dict[str, LtC], Tensor, Tensor]:
    """Both forms with the same weights and a full graph, and features that lie around their classes' centres."""
    torch.manual_seed(0)
    settings = MethodSettings()
    ours = LtC(FEATURES, CLASSES, DOMAINS, settings)
    dense = copy.deepcopy(ours)
    assert isinstance(dense.head, LtCHead)
    dense.head = DenseHead(dense.head)
    centres, nodes = torch.rand(CLASSES, FEATURES), DOMAINS * CLASSES
    prototypes = centres.repeat(DOMAINS, 1) + 0.3 * torch.rand(nodes, FEATURES)
    for method in (ours, dense):
        assert isinstance(method.head, LtCHead)
        method.head.graph.replace(prototypes, torch.ones(nodes), torch.ones(2))
    labels = torch.randint(CLASSES, [PER_DOMAIN * (DOMAINS - 1 + 2)])
    features = centres[labels] + 0.3 * torch.rand(len(labels), FEATURES)
    methods = {"ours": ours.to(device), "dense": dense.to(device)}
    return methods, features.to(device), labels.to(device)


class HeadStep:
    def __init__(self, method: LtC, labels: Tensor) -> None:
        self.method, self.labels = method, labels

    def __call__(self, features: Tensor) -> Tensor:
        """The losses, followed by the features' gradient."""
        features = features.detach().requires_grad_()
        batch = Batch(features, self.labels, Layout(DOMAINS, PER_DOMAIN, ("weak", "strong")))
        losses = torch.stack(list(self.method(batch, features.new_ones(())).losses.values()))
        gradient, *_ = torch.autograd.grad(losses.sum(), [features, *self.method.parameters()])
        return torch.cat([losses.detach(), gradient.flatten()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capture", action="store_true", help="on a GPU, time our head in a CUDA graph")
    capture, on_gpu = parser.parse_args().capture, bool(find_gpus().usable)
    device = torch.device("cuda" if on_gpu else "cpu")
    keep_freed_memory()
    methods, features, labels = methods_and_batch(device)

    ours, dense = (HeadStep(copy.deepcopy(method), labels)(features) for method in methods.values())
    count = len(ours) - features.numel()
    loss_error = float(((ours - dense).abs() / dense.abs().clamp(min=1e-6))[:count].max())
    gradient_error = float((ours - dense)[count:].norm() / dense[count:].norm())
    print(f"{device_name(device)}, {torch.get_num_threads()} thread(s)")
    print(f"Relative difference: {loss_error:.1e} in the losses, {gradient_error:.1e} in the gradient")

    stopwatch, seconds = Stopwatch(50 if on_gpu else 1, 5, device), {}
    for name, method in methods.items():
        step = HeadStep(method, labels)
        captured = capture and on_gpu and name == "ours"
        timing = stopwatch.measure(CapturedStep(step, features) if captured else step, repeat(features))
        seconds[name] = timing.median
        print(f"{name:6}{1e3 * timing.median:8.1f} ms ({1e3 * min(timing.steps):.1f} to {1e3 * max(timing.steps):.1f})")
    print(f"Ours is {seconds['dense'] / seconds['ours']:.1f}× as fast")
    if on_gpu and (whole := measured_step_seconds(BENCH_FILE)):
        print(f"It is {seconds['ours'] / whole:.1%} of the step in {BENCH_FILE}")
    if not (loss_error < TOLERANCE and gradient_error < TOLERANCE):
        sys.exit("The two forms disagree.")


if __name__ == "__main__":
    main()
