"""How long whole `ltc-scale train` commands take to reach an accuracy: python -m benchmarks.time_to_accuracy

A schedule fits its run's length, so each recipe is run at growing lengths, and the first run to reach the goal is
timed. Without data.shards, the data is a synthetic miniature of 20 classes.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ltc_scale.config.loading import find_config, read_json
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.demo.miniature import miniature
from ltc_scale.runs.cards import Result

CLASSES, TRAIN_IMAGES, TEST_IMAGES = 20, 2000, 1000
PAPER = read_json(find_config("paper/digits5"))
RECIPES = {
    "ours": [],
    "adabn": ["method.name=adabn"],
    "papers_losses": [
        "data.strong_sources=0",
        *(f"method.{key}={str(value).lower()}" for key, value in PAPER["method"].items()),
    ],
}


class Attempt(NamedTuple):
    steps: int
    result: Result
    seconds: float
    cpu_seconds: float


def attempt(words: Sequence[str], steps: int) -> Attempt:
    """With no stored features, so that every stage counts."""
    with TemporaryDirectory() as scratch:
        own = [f"train.steps={steps}", f"run.dir={scratch}/run", f"data.features={scratch}/features"]
        own += ["monitoring.port=null", "train.evaluations=1", "train.stop_on_collapse=false"]
        start, before = time.perf_counter(), os.times()
        subprocess.run([sys.executable, "-m", "ltc_scale", "train", *words, *own], check=True, stdout=subprocess.PIPE)
        seconds, after = time.perf_counter() - start, os.times()
        cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
        return Attempt(steps, Result.load(Path(scratch, "run")), seconds, cpu_seconds)


def row(name: str, words: Sequence[str], lengths: Sequence[int], goal: float) -> str:
    for steps in sorted(lengths):
        last = attempt([*words, *RECIPES[name]], steps)
        if (accuracy := last.result.target_accuracy) is None:
            raise SystemExit(f"{last.result.target} has no labels to score on. Choose another target.")
        if reached := accuracy >= goal:
            break
    bound = "" if reached else "over "
    times = f"{bound}{last.seconds:.0f} s | {bound}{last.cpu_seconds:.0f} s"
    return f"| `{name}` | {times} | {last.steps:,} | {accuracy:.1f}% of {last.result.target_images:,} |"


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings for all recipes")
    parser.add_argument("--config", default="demo", help="default: %(default)s")
    parser.add_argument("--goal", type=float, default=90, help="percent on the target (default: %(default)s)")
    parser.add_argument("--steps", type=int, action="append", help="a length to try (default: 100, 200 and 400)")
    parser.add_argument("--recipe", choices=RECIPES, action="append", help="default: all")
    arguments = parser.parse_intermixed_args(words)
    settings = ["--config", arguments.config, *arguments.overrides]
    with TemporaryDirectory() as scratch:
        if synthetic := not any(word.startswith("data.shards=") for word in settings):
            build_shards(miniature(TRAIN_IMAGES, TEST_IMAGES, CLASSES), Path(scratch, "shards"), quiet=True)
            settings.append(f"data.shards={scratch}/shards")
        print(f"\nTime to {arguments.goal:g}% on the target{', on synthetic data' * synthetic}; one seed\n")
        print("| Recipe | Time | CPU time | Steps | Accuracy |\n|---|---|---|---|---|", flush=True)
        for name in arguments.recipe or RECIPES:
            print(row(name, settings, arguments.steps or [100, 200, 400], arguments.goal), flush=True)


if __name__ == "__main__":
    main()
