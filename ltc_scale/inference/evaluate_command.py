"""Score a model on a domain: accuracy, accuracy by class, and the confusion matrix."""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path

from ltc_scale.inference.arguments import add_device, add_domain, add_model
from ltc_scale.inference.location import find_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("shards", metavar="SHARDS", type=Path, help="a folder that `ltc-scale shard` wrote")
    add_domain(parser)
    parser.add_argument("--split", choices=["train", "test"], help="default: test, if the domain has one")
    parser.add_argument("--out", metavar="FILE.csv", type=Path, help="write the whole confusion matrix here too")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    from ltc_scale.csv_lines import csv_line
    from ltc_scale.data.task import open_manifest
    from ltc_scale.output_file import output_file

    folder, manifest = find_model(arguments.model), open_manifest(arguments.shards)
    with output_file(arguments.out) if arguments.out else nullcontext() as out:
        from ltc_scale.inference.evaluation import evaluate

        domain, split, confusion = evaluate(
            folder, arguments.shards, manifest, arguments.domain, arguments.split, arguments.device
        )
        if out:
            out.writelines(map(csv_line, confusion.rows()))
    if arguments.json:
        print(json.dumps({"domain": domain, "split": split, **confusion.as_json()}, indent=2))
    else:
        print(
            f"{confusion.as_text()}\n\nAccuracy on {domain}: {confusion.accuracy():.2f}% of "
            f"{confusion.images.total():,} {split} images. Mean over classes: {confusion.mean_class_accuracy():.2f}%."
        )
