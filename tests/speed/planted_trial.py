"""Run in place of a rehearsal's process, with the fault that the variable FAULT names."""

import os
import sys
import time

fault = os.environ["FAULT"]
if fault == "hang":
    time.sleep(3600)
if fault == "crash":
    os.abort()
if fault == "silent exit":
    sys.exit(3)

import torch  # noqa: E402

from ltc_scale.backbones import domain_norm  # noqa: E402
from ltc_scale.training import step  # noqa: E402
from ltc_scale.training.fast_path import trial  # noqa: E402


def compile_backbone(backbone, blocks_only):
    """The compiled form of BatchNorm without the compiler, which takes long on a CPU."""
    if fault == "error":
        raise RuntimeError("no kernel\nimage")
    for layer in domain_norm.norm_layers(backbone):
        layer.by_chunks = layer.by_reduction
    if fault == "wrong features":
        backbone.register_forward_hook(lambda module, inputs, features: features.flip(0), prepend=True)
    if fault == "wrong gradient":
        next(backbone.parameters()).register_hook(torch.zeros_like)


def compile_module(method):
    if fault == "wrong loss":
        method.settings = method.settings.model_copy(update={"edge_weight": 2})


step.compile_backbone, step.compile_module = compile_backbone, compile_module
trial.main()
