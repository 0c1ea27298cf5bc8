import pytest

from ltc_scale.errors import UserError
from ltc_scale.training import driver


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(driver, "_driver_cuda_version", lambda: "12.2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"driver supports CUDA 12\.2"):
        driver.refuse_unusable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    driver.refuse_unusable_gpu()
