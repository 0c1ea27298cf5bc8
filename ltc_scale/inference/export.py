"""A model as one ONNX file. What the prototypes send is computed beforehand, and stored as constants."""

import json
import logging
import warnings

import torch

from ltc_scale.errors import UserError
from ltc_scale.inference.model import Model
from ltc_scale.method.settings import BUILT_IN

OPSET = 18
MAX_BYTES = 2**31 - 2**26
"""ONNX holds 2 GiB in one file, the graph's constants included."""


def onnx_bytes(model: Model) -> bytes:
    """`model` is on the CPU."""
    if sum(weights.nbytes for weights in model.classifier.parameters()) > MAX_BYTES:
        raise UserError("The model is over ONNX's limit of 2 GiB a file. Use it through `ltc_scale.load_model`.")
    # An example of one image would fix the batch at one.
    example = torch.zeros(2, 3, model.image_size, model.image_size)
    # The exporter's notes on its own workings are of no use to a user.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model.classifier,
                (example,),
                input_names=["pixels"],
                output_names=["probabilities"],
                dynamic_shapes={"pixels": {0: "batch"}},
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        backbone, method = model.card.backbone, model.card.method.name
        raise UserError(
            f"{backbone if method in BUILT_IN else f'{backbone} with {method}'} has no ONNX form ({reason}). "
            "Use it through `ltc_scale.load_model`."
        ) from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    return program.model_proto.SerializeToString()
