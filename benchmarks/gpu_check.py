"""All that needs a GPU, on one card and with no download: make gpu-check

Each part has a process of its own, so that one crash hides nothing else. The page that results holds no paths of yours.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from ltc_scale.distributed.devices import cuda_versions, find_gpus
from ltc_scale.host import usable_cores

ROOT = Path(__file__).parents[1]
SHOWN_LINES = 25


class Part(NamedTuple):
    title: str
    arguments: Sequence[str]
    """For Python."""


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


def _tests(title: str, *paths: str) -> Part:
    return Part(title, ["-m", "pytest", "-m", "gpu", "--quiet", "--tb=short", "-p", "no:cacheprovider", *paths])


def _benchmark(title: str, *arguments: str) -> Part:
    quick = ["--turns=1", "--skip=tuned_pytorch_compiled"]
    return Part(title, ["-m", "benchmarks.speed", "--workload=resnet101", *quick, *arguments])


TOGETHER = [
    _tests("Decoding", "tests/speed/test_pipelines_agree.py"),
    _tests("The plain step", "tests/speed/test_no_host_reads.py", "tests/launching"),
    _tests("Compilation and capture", "tests/speed/test_same_losses.py"),
    _tests("The rehearsal", "tests/speed/test_rehearsal.py"),
    _tests("Using a model", "tests/inference", "tests/report"),
]
"""These mostly wait for the compiler, and so share the card."""
ALONE = [_benchmark("ResNet-101 at 6 × 16", "train.compile=true", "train.capture=true")]
SHARE_FOR_TESTS = 0.45


def run_together(parts: Sequence[Part], seconds: float) -> list[Outcome]:
    start, started = time.monotonic(), []
    for part in parts:
        log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - closed below
        options: dict = {"cwd": ROOT, "stdout": log, "stderr": log, "start_new_session": True}
        started.append((subprocess.Popen([sys.executable, *part.arguments], **options), log))
    outcomes = []
    for process, log in started:
        try:
            status = process.wait(max(0, start + seconds - time.monotonic()))
            verdict = f"killed by {signal.Signals(-status).name}" if status < 0 else "FAILED" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with log:
            log.seek(0)
            outcomes.append(Outcome(verdict, time.monotonic() - start, log.read()))
    return outcomes


def page(machine: str, outcomes: dict[str, Outcome]) -> str:
    lines = ["# ltc-scale GPU check", "", machine, "", "| Part | Result | Done within |", "|---|---|---|"]
    lines += [f"| {title} | {each.verdict} | {each.seconds:.0f} s |" for title, each in outcomes.items()]
    for title, each in outcomes.items():
        lines += ["", f"## {title}", "", *(f"    {line}" for line in each.output.strip().splitlines()[-SHOWN_LINES:])]
    return "\n".join([*lines, ""]).replace(str(ROOT), ".").replace(sys.prefix, ".venv").replace(str(Path.home()), "~")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=7.5, help="for all parts together (default: %(default)s)")
    arguments, gpus = parser.parse_args(), find_gpus()
    if not gpus.usable:
        sys.exit(f"Error: there is no GPU to check. {gpus.problem or 'Run this on a machine that has one.'}")
    import torch

    software = ", ".join(f"{name} {version(name)}" for name in ("ltc-scale", "torch", "deepspeed", "timm"))
    machine = (
        f"{torch.cuda.get_device_name()} with {usable_cores()} cores; {cuda_versions()}. "
        f"Python {platform.python_version()}, {software}."
    )
    deadline = time.monotonic() + 60 * arguments.minutes
    outcomes = run_together(TOGETHER, 60 * arguments.minutes * SHARE_FOR_TESTS)
    for part in ALONE:
        outcomes += run_together([part], deadline - time.monotonic())
    text = page(machine, {part.title: each for part, each in zip([*TOGETHER, *ALONE], outcomes, strict=True)})
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(text)
    print(f"{text}\nThis page is in {arguments.out}.")
    return int(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
