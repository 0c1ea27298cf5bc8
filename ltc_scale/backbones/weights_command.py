"""Fetch a backbone's pretrained weights to a file, for nodes that have no network."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backbone", metavar="BACKBONE", help="a value of model.backbone, such as resnet101")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="where the file goes; the nodes must see it")


def run(arguments: argparse.Namespace) -> int:
    import shlex

    from ltc_scale.backbones.weights import fetch_weights

    path = fetch_weights(arguments.backbone, arguments.folder)
    print(f"Train with: {shlex.quote(f'model.pretrained={path.absolute()}')}")
    return 0
