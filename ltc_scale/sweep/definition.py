"""A sweep file: which targets, seeds and rows of settings to train."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ltc_scale.config.loading import PRESETS, preset_names, read_json
from ltc_scale.config.other_tools import our_setting
from ltc_scale.config.schema import Config
from ltc_scale.errors import UserError, suggest

SWEEPS = PRESETS / "sweeps"


class Row(BaseModel, extra="forbid"):
    name: str = ""
    base: str | None = None
    """In place of the sweep's."""
    set: dict[str, Any] = {}
    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """The row is repeated for each combination of these values."""


class Sweep(BaseModel, extra="forbid"):
    title: str = ""
    base: str | None = None
    """A configuration file or a preset."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """By default, every domain that has labels."""
    seeds: Annotated[list[int], Field(min_length=1)] = [0, 1, 2]
    set: dict[str, Any] = {}
    rows: Annotated[list[Row], Field(min_length=1)] = [Row()]


def read_sweep(source: str) -> Sweep:
    """From a file or a shipped sweep's name. A training configuration or preset is a sweep of one row."""
    name = source.removeprefix("configs/").removeprefix("sweeps/").removesuffix(".json")
    shipped = sorted(file.stem for file in SWEEPS.glob("*.json"))
    if not Path(source).is_file() and name not in shipped:
        if name not in preset_names():
            raise UserError(f"There is no file, sweep or preset '{source}'. {suggest(name, shipped + preset_names())}")
        return Sweep(base=name)
    path = Path(source) if Path(source).is_file() else SWEEPS / f"{name}.json"
    content = read_json(path)
    if isinstance(content, dict) and content and content.keys() <= Config.model_fields.keys():
        return Sweep(base=source)
    try:
        sweep = Sweep.model_validate(content, strict=True)
    except ValidationError as error:
        raise _malformed(path, error) from None
    parts: list[Sweep | Row] = [sweep, *sweep.rows]
    for part in parts:
        if part.base and (path.parent / part.base).is_file():
            part.base = str(path.parent / part.base)
    return sweep


def _malformed(path: Path, error: ValidationError) -> UserError:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        known = Row.model_fields if len(problem["loc"]) > 1 else Sweep.model_fields
        hint = our_setting(place) or suggest(str(problem["loc"][-1]), known)
        return UserError(f"{path} has an unknown key '{place}'. {hint}")
    example = '{"base": "pacs_r18", "seeds": [0, 1], "rows": [{"vary": {"method.graph": [true, false]}}]}'
    return UserError(f"In {path}, {place or 'the content'} is wrong: {problem['msg']}. A sweep looks like {example}.")
