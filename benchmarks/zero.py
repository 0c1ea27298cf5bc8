"""A rank's memory and time a step at each ZeRO stage, with and without recomputation: python -m benchmarks.zero

DINOv2-base trains from a random start on CPU ranks, for a few steps on a few small images of noise.
"""

import argparse
import ctypes
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.speed.workloads import COMMON_SETTINGS, digit_shards
from harness.forked_job import ForkedJob
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.data.task import open_task
from ltc_scale.distributed.ranks import join_ranks
from ltc_scale.metrics.recorder import Notes
from ltc_scale.training.assembly import assemble

SETTINGS = ("model.backbone=dinov2_base", "data.image_size=112", "train.batch_per_domain=2", "data.target=usps")
TIMED_STEPS = 3
SAMPLE_SECONDS = 0.002


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes() -> int:
    """What glibc has handed out and not got back, as mappings and from its heaps."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counts = mallinfo().counts
    return counts[4] + counts[7]


def measure(settings: list[str], out: Path, rank: int) -> None:
    """In place of the trainer, on each rank."""
    ranks, config = join_ranks(timeout=3600), resolve(load_config(None, settings), gpu=False)
    before = allocated_bytes()
    job = assemble(config, open_task(config.data.shards, config.data.target, None), ranks)
    batch = job.step.example_batch()

    def step() -> float:
        start = time.process_time()
        for _ in range(config.train.accumulate - 1):
            job.step.accumulate(batch, 0.5)
        job.step(1, batch, 0.5, 1.0, Notes())()
        return time.process_time() - start

    # Sampling costs time, so it has the first step, which is not timed.
    with ThreadPoolExecutor(1) as thread:
        first, peak = thread.submit(step), 0
        while wait([first], SAMPLE_SECONDS).not_done:
            peak = max(peak, allocated_bytes())
        first.result()
    seconds = [step() for _ in range(TIMED_STEPS)]
    sizes = [
        sum(tensor.nbytes for state in job.step.optimizer.adam.state.values() for tensor in state.values()),
        allocated_bytes() - before,
        peak - before,
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    ]
    found = ranks.gather((sizes, seconds))
    ranks.on_first(lambda: out.write_text(json.dumps([job.learner.precision, len(batch.inputs), found])))
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, such as data.image_size=224")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    print("| Stage | Recomputes | Adam's state | Between steps | Peak | Peak resident | CPU seconds a step (spread) |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        shards, out = Path(scratch, "shards"), Path(scratch, "found.json")
        digit_shards(shards)
        for recompute, zero in product(("false", "true"), range(3)):
            settings = [*COMMON_SETTINGS, *SETTINGS, f"data.shards={shards}", *arguments.overrides]
            settings += [f"train.zero={zero}", f"train.recompute={recompute}"]
            with ForkedJob(arguments.ranks, [], partial(measure, settings, out)) as job:
                if set(job.wait()) != {0}:
                    sys.exit(job.output or "The ranks took too long. Give a smaller model or batch.")
            precision, views, found = json.loads(out.read_text())
            sizes, seconds = (list(zip(*column, strict=True)) for column in zip(*found, strict=True))
            steps = list(map(statistics.fmean, seconds))
            cells = [f"{max(by_rank) / 1e6:,.0f}" for by_rank in sizes]
            cells.append(f"{statistics.median(steps):.2f} ({min(steps):.2f}–{max(steps):.2f})")
            print(f"| {zero} | {recompute} | {' | '.join(cells)} |", flush=True)
    print(f"\nMB on the fullest of {arguments.ranks} ranks, each with {views} views a batch, in {precision}.")


if __name__ == "__main__":
    main()
