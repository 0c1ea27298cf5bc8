"""Make a small synthetic data set, train on it with two ranks, and compare with training on the sources alone."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from ltc_scale.errors import UserError

METHODS = {"source_only": "sources only", "ltc": "adapted (LtC-MSDA)"}


def demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="where data and runs go (%(default)s)")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings for both runs")


def demo(arguments: argparse.Namespace) -> None:
    """Make a small synthetic data set, train on it with two ranks, and compare with training on the sources alone."""
    from ltc_scale.config.loading import load_config
    from ltc_scale.data.manifest import Manifest
    from ltc_scale.data.sharding.build import build_shards
    from ltc_scale.demo.miniature import miniature
    from ltc_scale.runs.cards import Result

    target, shards = load_config("demo", arguments.overrides).data.target, arguments.out / "shards"
    print("The data is synthetic: 345 three-digit numbers in 6 styles, from scikit-learn's handwritten digits.")
    if not (shards / Manifest.FILE).exists():
        build_shards(miniature(), shards)
    for method, title in METHODS.items():
        print(f"\n== {title} ==", flush=True)
        settings = [f"data.shards={shards}", f"method.name={method}", f"run.dir={arguments.out / method}"]
        _train_on_two_ranks([*arguments.overrides, *settings])
    print(f"\nAccuracy on {target}, whose labels neither run saw (synthetic data, 345 classes):")
    for method, title in METHODS.items():
        result = Result.load(arguments.out / method)
        print(f"  {title:20}{result.target_accuracy:5.1f}% of {result.target_images:,} images")
    print(f"To see more: ltc-scale report {arguments.out / 'ltc'} {arguments.out / 'source_only'}")


def _train_on_two_ranks(settings: list[str]) -> None:
    """On the CPU, so that the demo is the same on a machine with one GPU or none."""
    from ltc_scale.distributed.launchers import local_ranks

    command = [sys.executable, "-m", "ltc_scale", "train", "--config", "demo", *settings]
    ranks = [subprocess.Popen(command, env=os.environ | variables) for variables in local_ranks(2)]
    try:
        failed = ranks[0].wait() or ranks[1].wait()
    finally:
        for rank in ranks:
            rank.terminate()  # One that is still training saves first.
        for rank in ranks:
            rank.wait()
    if failed:
        raise UserError("The demo stopped, for the reason above. To start it afresh, give another folder with --out.")
