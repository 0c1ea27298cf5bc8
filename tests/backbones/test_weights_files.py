import argparse
import os
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from ltc_scale.backbones.build import build_backbone
from ltc_scale.errors import UserError

NAME = "test_resnet"


@pytest.fixture(scope="module")
def state():
    """Unlike a fresh network's in every tensor, so that one which is passed over shows."""
    return {key: torch.rand(t.shape).to(t.dtype) for key, t in timm.create_model(NAME).state_dict().items()}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def run(content, name=NAME, side=32, **options):
        torch.save(content, file := tmp_path_factory.getbasetemp() / "weights.pt", **options)
        return build_backbone(name, side, file).network.state_dict()

    return run


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def zeroed(state):
    return {key: 0 * tensor for key, tensor in state.items()}


def without(word, state):
    return {key: tensor for key, tensor in state.items() if word not in key}


class Settings(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__.update(values)


WHOLE = {
    "swav": lambda s: under(
        "module.", s | dict.fromkeys(["projection_head.0.bias", "prototypes.weight"], torch.ones(1))
    ),
    "lightning": lambda s: {
        "state_dict": under("model.", s),
        "hyper_parameters": {"root": Path(), "lr": np.float64(1)},
    },
    "moco": lambda s: {"state_dict": under("module.encoder_k.", zeroed(s)) | under("module.encoder_q.", s)},
    "beside a head": lambda s: under("backbone.", s) | {"bottleneck.0.weight": torch.ones(2)},
    "with an optimiser": lambda s: {"model_state_dict": s, "opt": {"state": {0: {"step": torch.ones(())}}}},
    "with arguments": lambda s: {"net": s, "args": argparse.Namespace(lr=1), "loss": torch.nn.CrossEntropyLoss()},
    "with an average": lambda s: {"state_dict": zeroed(s), "state_dict_ema": s},
    "another classifier": lambda s: without("fc.", s) | {"fc.0.weight": torch.ones(3, 3)},
    "no count of batches": lambda s: without("num_batches", s),
    "half precision": lambda s: {key: tensor.half() for key, tensor in s.items()},
}


@pytest.mark.parametrize("kind", WHOLE)
def test_a_file_that_holds_the_whole_backbone_loads_equal_to_its_source(kind, state, load):
    torch.testing.assert_close(load(WHOLE[kind](state)), without("fc.", state), atol=1e-3, rtol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_containers_and_numbers_of_other_libraries_are_passed_over(zipped, state, load):
    history = defaultdict(list, loss=deque([1.0, 2.0]))
    content = Settings(model=state, history=history, best={np.int64(3): np.float64(0.3)}, config=Settings(lr=1))
    torch.testing.assert_close(load(content, _use_new_zipfile_serialization=zipped), without("fc.", state))


@settings(max_examples=8)
@given(st.lists(st.sampled_from(["module", "_orig_mod", "encoder", "0", "layer1"]), max_size=3), st.integers(0, 3))
def test_any_prefix_in_any_wrapper_is_taken_off(state, load, parts, wrappers):
    content = under("".join(f"{part}." for part in parts), state)
    for number in range(wrappers):
        content = {f"level{number}": content, "epoch": 3}
    torch.testing.assert_close(load(content), without("fc.", state))


REFUSED = {
    "it lacks bn1.weight": lambda s: without("bn", s),
    "it lacks conv1.1.running_mean": lambda s: without("running", s),
    "no place for layer1.7.conv1.weight": lambda s: under("model.", s | {"layer1.7.conv1.weight": torch.ones(1)}),
    "shape is wrong for bn1.bias": lambda s: s | {"bn1.bias": torch.ones(1)},
    "NaN or infinite values in bn1.bias": lambda s: s | {"bn1.bias": s["bn1.bias"] / 0},
    r"2 times, under left\., right\.": lambda s: {"left": s, "right": zeroed(s)},
    r"whole model.*model\.state_dict\(\)": lambda _: timm.create_model(NAME),
    "does not hold a state dict": lambda _: [1, 2],
    "model.start_from": lambda _: {"backbone.bn1.variances": torch.ones(2, 2)},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_any_other_file_is_refused_with_the_true_reason(reason, state, load):
    with pytest.raises(UserError, match=reason):
        load(REFUSED[reason](state))


def test_a_deeper_network_of_the_same_family_is_refused(load):
    with pytest.raises(UserError, match=r"no place for layer1\.2\.conv1\.weight"):
        load(torchvision.models.resnet34().state_dict(), "resnet18")


def test_position_embeddings_are_resized_and_the_original_releases_names_are_known(load):
    state = timm.create_model("test_vit").state_dict()
    loaded = load({"teacher": under("backbone.", state | {"mask_token": torch.ones(1)})}, "test_vit", side=32)
    assert loaded["pos_embed"].shape[1] == 5 and loaded["cls_token"].equal(state["cls_token"])


def test_a_digit_network_is_accounted_for_too(load):
    state = build_backbone("digits_small", 32).network.state_dict()
    torch.testing.assert_close(load({"model": under("features.", state)}, "digits_small"), state)
    with pytest.raises(UserError, match="it lacks"):
        load(without("running", state), "digits_small")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, os.makedirs])
def test_no_code_in_a_file_is_run(function, zipped, load, tmp_path):
    class Payload:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="state dict"):
        load({"model": Payload()}, _use_new_zipfile_serialization=zipped)
    assert not (tmp_path / "ran").exists()


def test_safetensors_are_known_without_their_suffix_and_a_pointer_to_them_is_named(state, tmp_path):
    safetensors.torch.save_file(state, tmp_path / "3fa9")
    assert build_backbone(NAME, 32, tmp_path / "3fa9").network.bn1.bias.equal(state["bn1.bias"])
    (tmp_path / "3fa9").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="git lfs pull"):
        build_backbone(NAME, 32, tmp_path / "3fa9")


def test_a_transformers_file_or_folder_is_answered_with_timms_name(tmp_path):
    safetensors.torch.save_file({"resnet.embedder.embedder.convolution.weight": torch.ones(1)}, tmp_path / "model")
    (tmp_path / "config.json").write_text('{"transformers_version": "4.40.0"}')
    for path in (tmp_path, tmp_path / "model"):
        with pytest.raises(UserError, match=r"transformers library.*resnet18\.tv_in1k"):
            build_backbone("resnet18", 32, path)


@pytest.mark.parametrize("part", ["", "model", "model/weights.safetensors", "model/model.json"])
def test_a_run_or_model_of_ours_is_pointed_to_start_from(part, finished_run):
    with pytest.raises(UserError, match=r"as model\.start_from"):
        build_backbone("digits_small", 32, finished_run / part)
