"""What all methods' settings have, and methods by name. Reading a configuration must not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, SerializeAsAny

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


class Section(BaseModel):
    """An unknown key is an error, and the text under a field is its entry in the configuration reference."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class CommonSettings(Section):
    name: Literal["ltc", "source_only", "adabn", "dann", "m3sda", "mcd", "mdd", "mcc", "oracle"] = "ltc"
    """The method, or a baseline. `oracle` trains on the target's labels: it is a ceiling, not a result."""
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


def method_class(name: str, *, frozen: bool = False) -> "type[Method]":
    module, _, attribute = BUILT_IN[name].partition(":")
    method = getattr(import_module(f"ltc_scale.method.{module}"), attribute)
    return method.on_frozen_features() if frozen else method


def default_settings() -> CommonSettings:
    from ltc_scale.method.ltc.settings import MethodSettings

    return MethodSettings()


def _of_named_method(values: Any) -> Any:
    """Presets hold the default method's keys and serve the baselines too, so those pass over them."""
    if not isinstance(values, dict):
        return values
    checked = type(default_settings()).model_validate(values, strict=True)
    common = checked.model_dump(include=set(CommonSettings.model_fields))
    return checked if checked.name == "ltc" else CommonSettings(**common)


AnyMethodSettings = Annotated[SerializeAsAny[CommonSettings], BeforeValidator(_of_named_method)]
