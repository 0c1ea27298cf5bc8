"""Label image files with a model, as CSV: path,label,confidence."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

from ltc_scale.data.sharding.command import add_max_unreadable
from ltc_scale.errors import UserError
from ltc_scale.inference.arguments import add_device, add_domain, add_model
from ltc_scale.inference.location import find_model

MAX_WORKERS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", type=Path, help="images, and folders to search at any depth"
    )
    parser.add_argument("--out", metavar="FILE.csv", type=Path, help="where to write (default: standard output)")
    parser.add_argument(
        "--top", "--top-k", metavar="K", type=int, default=1, help="add the columns label_2, confidence_2, ... up to K"
    )
    add_max_unreadable(parser)
    parser.add_argument("--workers", metavar="N", type=int, help="processes that decode images (default: one a core)")
    add_domain(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    from ltc_scale.inference.image_files import list_images
    from ltc_scale.output_file import output_file

    if arguments.top < 1:
        raise UserError(f"--top is {arguments.top}. Give a number from 1.")
    if not 0 <= arguments.max_unreadable <= 100:
        raise UserError(f"--max-unreadable is {arguments.max_unreadable:g}. Give a percentage from 0 to 100.")
    if arguments.workers is not None and not 1 <= arguments.workers <= MAX_WORKERS:
        raise UserError(f"--workers is {arguments.workers}. Give a number from 1 to {MAX_WORKERS}.")
    folder, files = find_model(arguments.model), list_images(arguments.paths)
    with output_file(arguments.out) if arguments.out else nullcontext(sys.stdout.buffer) as out:
        from ltc_scale.inference.model import load_model
        from ltc_scale.inference.prediction import write_predictions

        model = load_model(folder, device=arguments.device, domain=arguments.domain)
        rows = write_predictions(model, files, out, arguments.top, arguments.max_unreadable, arguments.workers)
    if arguments.out:
        print(f"Labelled {rows:,} image{'s' * (rows > 1)} in {arguments.out}.", file=sys.stderr)
