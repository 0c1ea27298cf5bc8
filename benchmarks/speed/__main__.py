"""Training speed beside tuned PyTorch, the paper's way and the limit. It runs unchanged under any launcher."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.speed.contenders import Contest
from benchmarks.speed.results import BENCH_FILE, HEADER, BenchResult, Measurement, WorkloadResult
from benchmarks.speed.stopwatch import Stopwatch, cpu_seconds
from benchmarks.speed.workloads import WORKLOADS, scratch_folder
from ltc_scale.config.schema import TrainSettings
from ltc_scale.distributed.devices import device_name
from ltc_scale.distributed.launchers import find_place
from ltc_scale.distributed.ranks import Ranks, join_ranks
from ltc_scale.errors import SharedError, UserError

CPU_WORKLOADS, GPU_WORKLOADS = ["resnet18", "digits"], ["resnet101", "resnet101_x64", "digits"]
OPTIONAL = ["tuned_pytorch", "tuned_pytorch_compiled", "papers_way", "limit"]
MIN_GPU_WINDOW = 32


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, such as train.compile=true")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="may be given more than once")
    parser.add_argument("--skip", action="append", choices=OPTIONAL, default=[], help="may be given more than once")
    parser.add_argument("--compiled-on-cpu", action="store_true", help="time tuned_pytorch_compiled on a CPU too")
    parser.add_argument("--windows", type=int, default=3, help="timed windows of steps a turn (default: %(default)s)")
    parser.add_argument("--turns", type=int, default=3, help="turns of each contender (default: %(default)s)")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is busy")
    parser.add_argument("--out", type=Path, default=BENCH_FILE, help="default: %(default)s")
    parser.add_argument("--local_rank", "--local-rank", help="set by the deepspeed launcher")
    arguments = parser.parse_intermixed_args(words)
    if min(arguments.windows, arguments.turns) < 1:
        parser.error("--windows and --turns must be at least 1.")
    return arguments


def main(words: Sequence[str] | None = None) -> None:
    arguments, load = parse(words), os.getloadavg()[0]
    ranks = join_ranks(TrainSettings().startup_timeout)
    device = device_name(ranks.device)
    if not (ranks.on_gpu or arguments.compiled_on_cpu):
        arguments.skip.append("tuned_pytorch_compiled")  # Compiling it takes minutes there.
    clock = "cpu" if arguments.cpu_time else "wall"
    result = BenchResult(
        device=device,
        ranks=ranks.world,
        cores_per_rank=ranks.cores,
        load_before=load,
        clock=clock,
        overrides=arguments.overrides,
    )
    _say(ranks, f"{device}, {ranks.world} rank(s) with {ranks.cores} core(s) each, load {load:.1f}, {clock} time")
    # The trainer times its own steps, so the clock has to change for it too.
    timer = mock.patch("time.perf_counter", cpu_seconds if arguments.cpu_time else time.perf_counter)
    # A DataLoader's workers deliver together, so a window spans at least one round of them.
    gpu_window = max(MIN_GPU_WINDOW, *ranks.gather(ranks.cores))
    with scratch_folder(arguments.out.parent, ranks) as scratch, timer:
        for name in dict.fromkeys(arguments.workload or (GPU_WORKLOADS if ranks.on_gpu else CPU_WORKLOADS)):
            config, task = WORKLOADS[name].open(scratch, ranks, arguments.overrides)
            window = gpu_window if ranks.on_gpu else WORKLOADS[name].cpu_window
            contest = Contest(config, task, ranks, Stopwatch(window, arguments.windows, ranks.device), scratch / name)
            result.workloads[name] = _hold(contest, name, arguments.skip, arguments.turns)
            if ranks.is_first:
                arguments.out.write_text(result.model_dump_json(indent=2) + "\n")
    _say(ranks, f"\nThe figures are in {arguments.out}.")


def _hold(contest: Contest, name: str, skipped: list[str], turns: int) -> WorkloadResult:
    layout, ranks, watch = contest.shared.source.layout, contest.ranks, contest.stopwatch
    images, views = layout.images.stop * ranks.world, layout.rows * ranks.world
    result = WorkloadResult(images_per_step=images, views_per_step=views, contenders={})
    shape = f"{images} images and {views} views of {contest.config.data.image_size} px a step"
    _say(ranks, f"\n{name}: {shape}; medians of {turns} turns of {watch.windows} windows of {watch.window} steps\n")
    # In turns, so that a change in the machine's speed falls on all alike.
    for turn in range(turns):
        for contender, measure in contest.contenders().items():
            earlier = result.contenders.get(contender)
            if contender not in skipped and (earlier or not turn):
                found = _if_it_fits(measure)
                result.contenders[contender] = earlier + found if earlier and found else found
    _say(ranks, "\n".join([HEADER, *map(result.row, result.contenders)]))
    return result


def _if_it_fits(measure: Callable[[], Measurement]) -> Measurement | None:
    try:
        return measure()
    except torch.OutOfMemoryError:
        return None


def _say(ranks: Ranks, text: str) -> None:
    if ranks.is_first:
        print(text, flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(1 if isinstance(error, SharedError) and find_place().rank else f"Error: {error}")
    dist.destroy_process_group()
