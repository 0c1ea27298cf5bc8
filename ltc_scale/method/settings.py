"""What all methods' settings have, and methods by name. Reading a configuration must not import torch."""

import json
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import PydanticCustomError

from ltc_scale.method.outside import is_named, is_outside, outside_class

if TYPE_CHECKING:
    from ltc_scale.method.interface import Method

Share = Annotated[float, Field(ge=0, lt=1)]
BUILT_IN = {
    "ltc": "ltc.method:LtC",
    "source_only": "baselines.supervised:SourceOnly",
    "adabn": "baselines.supervised:AdaBN",
    "dann": "baselines.dann:DANN",
    "m3sda": "baselines.m3sda:M3SDA",
    "mcd": "baselines.mcd:MCD",
    "mdd": "baselines.mdd:MDD",
    "mcc": "baselines.mcc:MCC",
    "oracle": "baselines.supervised:Oracle",
}
GIVEN = "given"
"""The context in which a user's configuration is validated, as against a stored one."""


def _method_name(name: str) -> str:
    if name not in BUILT_IN and not is_outside(name):
        raise PydanticCustomError("method", f"Input should be {', '.join(map(repr, BUILT_IN))} or MODULE:CLASS")
    return name


class Section(BaseModel):
    """An unknown key is an error, and the text under a field is its entry in the configuration reference."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class CommonSettings(Section):
    name: Annotated[str, AfterValidator(_method_name)] = "ltc"
    """`ltc`; a baseline: `source_only`, `adabn`, `dann`, `m3sda`, `mcd`, `mdd`, `mcc` or `oracle`; or
    [your own](own-method.md), as `MODULE:CLASS`. `oracle` trains on the target's labels: it is a ceiling, not a
    result."""
    hidden: Literal["features"] | PositiveInt = 256
    """The width of the head's hidden layer. `features` is the backbone's."""
    dropout: Share = 0.0
    """Dropout on the head's hidden layer."""
    ramp: Annotated[float, Field(ge=0, le=1)] = 0.4
    """The share of the run over which the losses on the target rise from 0 to their weight."""

    @property
    def variant(self) -> str:
        """The name, with anything that makes this another method to a reader."""
        return self.name


class UnreadSettings(CommonSettings, extra="allow"):
    """An outside method's, as a folder stores them: their class is not imported, or no longer takes them."""


def method_class(name: str, *, frozen: bool = False) -> "type[Method]":
    if name in BUILT_IN:
        module, _, attribute = BUILT_IN[name].partition(":")
        method = getattr(import_module(f"ltc_scale.method.{module}"), attribute)
    else:
        method = outside_class(name)
    return method.on_frozen_features() if frozen else method


def default_settings() -> CommonSettings:
    from ltc_scale.method.ltc.settings import MethodSettings

    return MethodSettings()


def typed_settings(method: "type[Method]", values: dict[str, Any]) -> CommonSettings:
    """From what JSON holds, where a tuple is a list and a path is text."""
    return method.Settings.model_validate_json(json.dumps(values), strict=True)


def _of_named_method(values: Any, info: ValidationInfo) -> Any:
    """Presets hold the default method's keys and serve the baselines too, so those pass over them."""
    if not isinstance(values, dict):
        return values
    if is_outside(name := values.get("name")):
        return _of_outside_method(str(name), values, info.context == GIVEN)
    checked = type(default_settings()).model_validate(values, strict=True)
    common = checked.model_dump(include=set(CommonSettings.model_fields))
    return checked if checked.name == "ltc" else CommonSettings(**common)


def _of_outside_method(name: str, values: dict[str, Any], given: bool) -> CommonSettings:
    if is_named(name):
        with nullcontext() if given else suppress(ValidationError):
            return typed_settings(outside_class(name), values)
    return UnreadSettings(**values)


AnyMethodSettings = Annotated[SerializeAsAny[CommonSettings], BeforeValidator(_of_named_method)]
