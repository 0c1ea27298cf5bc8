import json

import numpy as np
import onnxruntime
import pytest
import torch

import ltc_scale
from ltc_scale.cli.models import ONNX_MODEL


@pytest.mark.parametrize("method", [{}, {"neighbours": "all", "distance": "mean_square"}, {"graph": False}])
def test_onnxruntime_agrees_with_torch_at_any_batch_size(command, untrained, tmp_path, method):
    folder, out = untrained(classes=["é", "b", "c"], **method), tmp_path / "model.onnx"
    command("export", folder, "--out", out, "--domain", "blue")
    model, session = ltc_scale.load_model(folder, device="cpu", domain="blue"), onnxruntime.InferenceSession(out)
    for batch in (1, 7):
        pixels = torch.rand(batch, 3, 32, 32)
        (found,) = session.run(["probabilities"], {"pixels": pixels.numpy()})
        np.testing.assert_allclose(found, model.probabilities(pixels), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert ltc_scale.__path__[0].encode() not in out.read_bytes()
    assert ONNX_MODEL(out)


def test_a_damaged_model_leaves_the_earlier_export(command, untrained, tmp_path):
    folder, out = untrained(), tmp_path / "model.onnx"
    (folder / "weights.safetensors").write_bytes(b"cut")
    out.write_text("earlier")
    assert "cut off or changed" in command("export", folder, "--out", out, "--overwrite", status=1).err
    assert out.read_text() == "earlier"
