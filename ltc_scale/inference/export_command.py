"""Write a model as one ONNX file, with its graph folded in and a free batch dimension."""

import argparse
from pathlib import Path

from ltc_scale.inference.arguments import add_domain, add_model
from ltc_scale.inference.location import find_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--out", metavar="FILE.onnx", type=Path, required=True, help="where to write")
    add_domain(parser)


def run(arguments: argparse.Namespace) -> None:
    from ltc_scale.output_file import output_file

    folder = find_model(arguments.model)
    with output_file(arguments.out) as out:
        from ltc_scale.inference.export import onnx_bytes
        from ltc_scale.inference.model import load_model

        model = load_model(folder, device="cpu", domain=arguments.domain)
        out.write(onnx_bytes(model))
    side = model.image_size
    print(
        f"Wrote {arguments.out}. It maps `pixels` [batch, 3, {side}, {side}], RGB from 0 to 1, to `probabilities` "
        f"[batch, {len(model.classes)}]; its metadata holds the names, as `classes`."
    )
