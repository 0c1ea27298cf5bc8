"""Write one self-contained HTML page of curves, graph, features and mistakes, with several runs side by side."""

import argparse
from pathlib import Path

from ltc_scale.errors import UserError
from ltc_scale.inference.arguments import add_device

MAX_RUNS = 8
MAX_IMAGES = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help=f"a run's folder, finished or not; up to {MAX_RUNS}")
    add("--out", metavar="FILE.html", type=Path, default="report.html", help="where to write (default: %(default)s)")
    add("--shards", metavar="DIR", type=Path, help="where the shards are, if they have moved since training")
    add("--images", metavar="N", type=int, default=2000, help="target images to classify (default: %(default)s)")
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    from ltc_scale.data.task import open_manifest
    from ltc_scale.output_file import output_file
    from ltc_scale.reporting.report.runs import read_runs

    if len(arguments.runs) > MAX_RUNS:
        raise UserError(f"A page holds up to {MAX_RUNS} runs, not {len(arguments.runs)}. Give fewer.")
    if not 1 <= arguments.images <= MAX_IMAGES:
        raise UserError(f"--images is {arguments.images}. Give a number from 1 to {MAX_IMAGES:,}.")
    runs = read_runs(arguments.runs)
    if arguments.shards and open_manifest(arguments.shards).checksum() not in {each.data_checksum for each in runs}:
        raise UserError(f"No run was trained on the data in {arguments.shards}. Give the shards that one was.")
    with output_file(arguments.out) as out:
        from ltc_scale.reporting.report.page import page

        out.write(page(runs, arguments.shards, arguments.images, arguments.device))
    print(f"Wrote {arguments.out}.")
