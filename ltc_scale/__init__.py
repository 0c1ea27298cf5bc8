"""A distributed trainer for multi-source domain adaptation with LtC-MSDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ltc_scale.errors import UserError as UserError
    from ltc_scale.inference.model import Model as Model
    from ltc_scale.inference.model import Prediction as Prediction
    from ltc_scale.inference.model import load_model as load_model
    from ltc_scale.method.batch import Batch as Batch
    from ltc_scale.method.batch import Features as Features
    from ltc_scale.method.batch import Layout as Layout
    from ltc_scale.method.batch import View as View
    from ltc_scale.method.collective import sum_over_ranks as sum_over_ranks
    from ltc_scale.method.interface import Method as Method
    from ltc_scale.method.interface import Outcome as Outcome
    from ltc_scale.method.interface import reverse_gradient as reverse_gradient
    from ltc_scale.method.ltc.head import LtCHead as LtCHead
    from ltc_scale.method.ltc.settings import MethodSettings as MethodSettings
    from ltc_scale.method.settings import CommonSettings as CommonSettings

_HOMES = {
    "load_model": "inference.model",
    "Model": "inference.model",
    "Prediction": "inference.model",
    "LtCHead": "method.ltc.head",
    "MethodSettings": "method.ltc.settings",
    "Method": "method.interface",
    "Outcome": "method.interface",
    "reverse_gradient": "method.interface",
    "Batch": "method.batch",
    "Layout": "method.batch",
    "Features": "method.batch",
    "View": "method.batch",
    "CommonSettings": "method.settings",
    "sum_over_ranks": "method.collective",
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    """These load on first use, as every command imports this package and torch takes seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ltc_scale' has no attribute '{name}'")
    return getattr(import_module(f"ltc_scale.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
