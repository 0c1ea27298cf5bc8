"""The commands that use a trained model."""

import argparse
import json
import sys
from contextlib import nullcontext
from pathlib import Path

from ltc_scale.cli.output import add_overwrite, csv_like, marked, output_file
from ltc_scale.cli.shard import add_max_unreadable
from ltc_scale.errors import UserError, note
from ltc_scale.method.outside import admit
from ltc_scale.text import csv_line, printable

MAX_RUNS = 8
MAX_IMAGES = 100_000

PREDICTIONS = csv_like(r"path\tlabel\tconfidence(\tlabel_\d+\tconfidence_\d+)*", r"[^\t]*(\t[^\t]*\t[01]\.\d{4})+")
CONFUSION_MATRIX = csv_like(r"class\timages\taccuracy\t.*", r"[^\t]*\t\d+\t[\d.]+(\t\d+)+")
ONNX_MODEL = marked(b"pytorch", b"pixels", b"probabilities")
REPORT_PAGE = marked(b"<!doctype html>", " · ltc-scale</title>".encode())


def predict_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", type=Path, help="images, and folders to search at any depth"
    )
    parser.add_argument("--out", metavar="FILE.csv", type=Path, help="where to write (default: standard output)")
    add_overwrite(parser)
    parser.add_argument(
        "--top", "--top-k", metavar="K", type=int, default=1, help="add the columns label_2, confidence_2, ... up to K"
    )
    parser.add_argument(
        "--min-confidence", metavar="P", type=float, default=0, help="leave the label empty below this, from 0 to 1"
    )
    add_max_unreadable(parser)
    parser.add_argument("--workers", metavar="N", type=int, help="processes that decode images (default: one a core)")
    add_domain(parser)
    add_device(parser)


def predict(arguments: argparse.Namespace) -> None:
    """Label image files with a model, as CSV: path,label,confidence."""
    from ltc_scale.images.finding import check_options, list_images
    from ltc_scale.runs.folder import find_model

    if arguments.top < 1:
        raise UserError(f"--top is {arguments.top}. Give a number from 1.")
    if not 0 <= arguments.min_confidence <= 1:
        raise UserError(f"--min-confidence is {arguments.min_confidence:g}. Give a number from 0 to 1, such as 0.8.")
    check_options(arguments.max_unreadable, arguments.workers)
    folder, files = find_model(arguments.model), list_images(arguments.paths)
    admit_methods(arguments)
    file = arguments.out and output_file(arguments.out, PREDICTIONS, arguments.overwrite)
    with file or nullcontext(sys.stdout.buffer) as out:
        from ltc_scale.inference.model import load_model
        from ltc_scale.inference.prediction import write_predictions

        model = load_model(folder, device=arguments.device, domain=arguments.domain)
        rows = write_predictions(
            model, files, out, arguments.top, arguments.max_unreadable, arguments.workers, arguments.min_confidence
        )
    if arguments.out:
        note(f"Labelled {rows:,} image{'s' * (rows > 1)} in {arguments.out}.")


def evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "shards", metavar="SHARDS", nargs="?", type=Path, help="what `ltc-scale shard` wrote (default: the run's)"
    )
    parser.add_argument("--labels", metavar="FILE.csv", type=Path, help="score only these images, by these labels")
    parser.add_argument("--against", metavar="MODEL", type=Path, help="with --labels, a model to compare with")
    add_domain(parser)
    parser.add_argument("--split", choices=["train", "test"], help="default: test, if the domain has one")
    parser.add_argument("--out", metavar="FILE.csv", type=Path, help="write the whole confusion matrix here too")
    add_overwrite(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_device(parser)


def evaluate(arguments: argparse.Namespace) -> None:
    """Score a model on a domain: accuracy, accuracy by class, and the confusion matrix."""
    from ltc_scale.data.task import open_manifest
    from ltc_scale.runs.folder import find_model, find_shards

    folder = find_model(arguments.model)
    admit_methods(arguments)
    arguments.shards = arguments.shards or find_shards(arguments.model, "SHARDS")
    manifest = open_manifest(arguments.shards)
    if arguments.labels or arguments.against:
        _evaluate_on_labels(arguments)
        return
    with output_file(arguments.out, CONFUSION_MATRIX, arguments.overwrite) if arguments.out else nullcontext() as out:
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


def _evaluate_on_labels(arguments: argparse.Namespace) -> None:
    if not arguments.labels:
        raise UserError("--against compares two models on checked images. Give those as --labels FILE.csv.")
    if arguments.out or arguments.split:
        raise UserError("--out and --split are for a whole domain, and --labels names its own images. Leave them out.")
    from ltc_scale.inference.comparison import compare_on_labels

    found = compare_on_labels(
        arguments.model, arguments.against, arguments.shards, arguments.labels, arguments.domain, arguments.device
    )
    print(json.dumps(found.as_json(), indent=2) if arguments.json else found.as_text())


def export_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--out", metavar="FILE.onnx", type=Path, required=True, help="where to write")
    add_overwrite(parser)
    add_domain(parser)


def export(arguments: argparse.Namespace) -> None:
    """Write a model as one ONNX file, with its graph folded in and a free batch dimension."""
    from ltc_scale.runs.folder import find_model

    folder = find_model(arguments.model)
    admit_methods(arguments)
    with output_file(arguments.out, ONNX_MODEL, arguments.overwrite) as out:
        from ltc_scale.inference.export import onnx_bytes
        from ltc_scale.inference.model import load_model

        model = load_model(folder, device="cpu", domain=arguments.domain)
        out.write(onnx_bytes(model))
    side = model.image_size
    print(
        f"Wrote {arguments.out}. It maps `pixels` [batch, 3, {side}, {side}], RGB from 0 to 1, to `probabilities` "
        f"[batch, {len(model.classes)}]; its metadata holds the names, as `classes`."
    )


def report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help=f"a run's folder, finished or not; up to {MAX_RUNS}")
    add("--out", metavar="FILE.html", type=Path, default="report.html", help="where to write (default: %(default)s)")
    add_overwrite(parser)
    add("--shards", metavar="DIR", type=Path, help="where the shards are, if they have moved since training")
    add("--images", metavar="N", type=int, default=2000, help="target images to classify (default: %(default)s)")
    add_method(parser)
    add_device(parser)


def report(arguments: argparse.Namespace) -> None:
    """Write one self-contained HTML page of curves, graph, features and mistakes, with several runs side by side."""
    from ltc_scale.data.task import open_manifest
    from ltc_scale.report.summary import read_runs

    if len(arguments.runs) > MAX_RUNS:
        raise UserError(f"A page holds up to {MAX_RUNS} runs, not {len(arguments.runs)}. Give fewer.")
    if not 1 <= arguments.images <= MAX_IMAGES:
        raise UserError(f"--images is {arguments.images}. Give a number from 1 to {MAX_IMAGES:,}.")
    runs = read_runs(arguments.runs)
    admit_methods(arguments)
    if arguments.shards and open_manifest(arguments.shards).checksum() not in {each.data_checksum for each in runs}:
        raise UserError(f"No run was trained on the data in {arguments.shards}. Give the shards that one was.")
    with output_file(arguments.out, REPORT_PAGE, arguments.overwrite) as out:
        from ltc_scale.report.page import page

        out.write(page(runs, arguments.shards, arguments.images, arguments.device))
    print(f"Wrote {arguments.out}.")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a finished run's folder, or its model folder")
    add_method(parser)


def add_method(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--method",
        metavar="MODULE:CLASS",
        action="append",
        default=[],
        help="your own method, to import; may repeat",
    )


def admit_methods(arguments: argparse.Namespace) -> None:
    for name in arguments.method:
        admit(name, "--method")


def add_domain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--domain", metavar="NAME", type=printable, help="the domain that the images come from (default: the target)"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
