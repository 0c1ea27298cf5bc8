"""The arguments that the commands which use a model share."""

import argparse
from pathlib import Path


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a finished run's folder, or its model folder")


def add_domain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--domain", metavar="NAME", help="the domain that the images come from (default: the target)")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
