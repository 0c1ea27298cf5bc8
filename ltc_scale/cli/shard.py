"""The `ltc-scale shard` command."""

import argparse
from pathlib import Path

from ltc_scale.data.sharding import MAX_UNREADABLE_PERCENT, SHORTER_SIDE, recipe_files


def shard_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a folder of DOMAIN/CLASS/IMAGE, of 'path label' lists, of WebDataset tars or of Parquet files; "
        "a CSV, JSON-lines or Parquet file with the columns path or image, domain and label; "
        f"a recipe's file; or a recipe's name: {', '.join(recipe_files())}",
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder, or that of an interrupted run")
    parser.add_argument(
        "--from",
        dest="at_hand",
        metavar="DIR",
        type=Path,
        help="where a recipe's zips, folders or .mat files are, so that nothing is downloaded; "
        "for a table or lists, the folder that their paths start from",
    )
    parser.add_argument(
        "--unlabelled",
        metavar="DOMAIN",
        action="append",
        default=[],
        help="store this domain without labels, whatever its folders or lists say; may be repeated",
    )
    parser.add_argument(
        "--shorter-side",
        metavar="PIXELS",
        type=int,
        default=SHORTER_SIDE,
        help="reduce images until their shorter side is at most this (default: %(default)s)",
    )
    add_max_unreadable(parser)
    parser.add_argument("--workers", metavar="N", type=int, help="processes that clean images (default: one a core)")
    parser.add_argument("--overwrite", action="store_true", help="replace finished shards of other data in OUT")
    parser.add_argument("--quiet", action="store_true", help="print errors only")


def shard(arguments: argparse.Namespace) -> None:
    """Turn folders, lists, a table or a public data set into shards."""
    from ltc_scale.data.sharding.build import build_shards

    build_shards(
        arguments.source,
        arguments.out,
        at_hand=arguments.at_hand,
        unlabelled=arguments.unlabelled,
        shorter_side=arguments.shorter_side,
        max_unreadable_percent=arguments.max_unreadable,
        workers=arguments.workers,
        overwrite=arguments.overwrite,
        quiet=arguments.quiet,
    )


def add_max_unreadable(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-unreadable",
        metavar="PERCENT",
        type=percentage,
        default=MAX_UNREADABLE_PERCENT,
        help="the share of files that may be unreadable and left out (default: %(default)g%%)",
    )


def percentage(text: str) -> float:
    return float(text.removesuffix("%"))
