"""A distributed trainer for multi-source domain adaptation with LtC-MSDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ltc_scale.errors import UserError as UserError
    from ltc_scale.inference.model import Model as Model
    from ltc_scale.inference.model import Prediction as Prediction
    from ltc_scale.inference.model import load_model as load_model
    from ltc_scale.method.ltc.head import LtCHead as LtCHead
    from ltc_scale.method.ltc.settings import MethodSettings as MethodSettings

_HOMES = {
    "load_model": "inference.model",
    "Model": "inference.model",
    "Prediction": "inference.model",
    "LtCHead": "method.ltc.head",
    "MethodSettings": "method.ltc.settings",
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    """These load on first use, as every command imports this package and torch takes seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ltc_scale' has no attribute '{name}'")
    return getattr(import_module(f"ltc_scale.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
