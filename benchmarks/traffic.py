"""What a DomainNet step sends, counted on real ranks, and a projection to many GPUs: python -m benchmarks.traffic

The ranks run on the CPU with small images and batches, on which the bytes do not depend.
"""

import argparse
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.results import BENCH_FILE, measured_step_seconds
from benchmarks.speed.workloads import COMMON_SETTINGS
from harness.standins import domainnet_shards
from harness.transfers import Transfer, count_transfers

TARGET_STEP_SECONDS = 112 / 4300
"""6 × 16 images and 16 second views, at the target of 4,300 views a second."""
BACKWARD_SHARE = 2 / 3
PAYLOAD_SHARE = 0.9
HOP_SECONDS = 10e-6


def extrapolated(on_two: Sequence[Transfer], on_four: Sequence[Transfer], world: int) -> list[Transfer]:
    """Some transfers hold a slot for each rank."""
    return [
        four._replace(bytes=four.bytes + (four.bytes - two.bytes) * (world - 4) // 2)
        for two, four in zip(on_two, on_four, strict=True)
    ]


def projected_efficiency(transfers: Sequence[Transfer], step_seconds: float, gpus: int, gigabits: float) -> float:
    """One GPU's step time over that of many. Transfers go round a ring one at a time, every hop at the link's rate."""

    def seconds(transfer: Transfer) -> float:
        on_the_link = 2 * (gpus - 1) / gpus * transfer.bytes * 8
        return on_the_link / (PAYLOAD_SHARE * gigabits * 1e9) + 2 * math.log2(gpus) * HOP_SECONDS

    backward, link_free, exposed = BACKWARD_SHARE * step_seconds, 0.0, 0.0
    for transfer in transfers:
        if transfer.backward_done is None:
            exposed += seconds(transfer)
        else:
            link_free = max(link_free, transfer.backward_done * backward) + seconds(transfer)
    return step_seconds / (step_seconds + exposed + max(0, link_free - backward))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, such as train.precision=float32")
    overrides, counted = parser.parse_args().overrides, {}
    print("| Ranks | Statistics: collectives | MB | Gradients: collectives | MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        domainnet_shards(shards := Path(scratch, "shards"))
        settings = ["--config=domainnet_r101", *COMMON_SETTINGS, f"data.shards={shards}", "data.image_size=32"]
        settings += ["train.batch_per_domain=2", "train.precision=bf16", *overrides]
        for world in (1, 2, 4):
            transfers = counted[world] = count_transfers(world, settings, Path(scratch))
            parts = ([size for size, done in transfers if (done is None) == forward] for forward in (True, False))
            print(f"| {world} |", *(f"{len(part)} | {sum(part) / 1e6:.1f} |" for part in parts), flush=True)

    measured, sizes = measured_step_seconds(BENCH_FILE), (8, 16, 32, 64)
    step_seconds = measured or TARGET_STEP_SECONDS
    origin = f"measured in {BENCH_FILE}" if measured else "the target, as no GPU step has been measured"
    print(f"\nProjected efficiency, not measured, at a step of {1e3 * step_seconds:.1f} ms ({origin})\n")
    print("| Link |", *(f"{gpus} GPUs |" for gpus in sizes))
    print("|---|" + "---|" * len(sizes))
    sent = {gpus: extrapolated(counted[2], counted[4], gpus) for gpus in sizes}
    for gigabits in (100, 400):
        cells = (f"{projected_efficiency(sent[gpus], step_seconds, gpus, gigabits):.1%} |" for gpus in sizes)
        print(f"| {gigabits} Gb/s |", *cells)


if __name__ == "__main__":
    main()
