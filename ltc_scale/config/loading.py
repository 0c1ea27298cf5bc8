"""From a JSON file or a preset, and `section.key=value` overrides, to a validated configuration."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from ltc_scale.backbones.names import DIGIT_NETWORKS, is_transformer
from ltc_scale.config.other_tools import our_setting
from ltc_scale.config.schema import MAY_CHANGE, Config
from ltc_scale.errors import UserError, suggest
from ltc_scale.method.outside import admit, is_outside, outside_class
from ltc_scale.method.settings import GIVEN, CommonSettings, default_settings
from ltc_scale.text import printable, safe_name, split_names

PRESETS = Path(__file__).parents[1] / "presets"
MAX_BYTES = 2**20
ABOUT_FINE_TUNING = (
    *("model.backbone", "model.pretrained", "model.batch_norm", "data.image_size"),
    *("train.steps", "train.epochs", "train.min_steps", "train.max_steps"),
    *("train.learning_rate", "train.head_rate_factor", "train.reference_batch"),
)

KEYS: dict[str, FieldInfo] = {
    f"{section}.{key}": field for section, settings in Config() for key, field in type(settings).model_fields.items()
}
DEFAULT_METHODS_KEYS = {f"method.{key}" for key, _ in default_settings() if key not in CommonSettings.model_fields}


def load_config(source: str | Path | None, overrides: Iterable[str] = ()) -> Config:
    file = None if source is None else find_config(source)
    values = {} if file is None else _flattened(read_json(file), str(source))
    is_preset = file is None or file.resolve().is_relative_to(PRESETS.resolve())
    texts = list(map(_split_override, overrides))
    own = _outside_keys(dict(texts).get("method.name", values.get("method.name")))
    keys = KEYS | own
    values = {_known(key, keys): value for key, value in values.items()}
    typed = {key: _parse_override(key, text, keys[_known(key, keys)]) for key, text in texts}
    if own and is_preset:  # Its keys for the default method may mean something else to this one.
        values = {key: value for key, value in values.items() if key not in DEFAULT_METHODS_KEYS}
    if (
        is_preset
        and "model.backbone" in values
        and _is_another_kind(typed.get("model.backbone"), values["model.backbone"])
    ):
        values.pop("train.learning_rate", None)
    values |= typed
    if not values.keys().isdisjoint(ABOUT_FINE_TUNING):
        values.setdefault("train.finetune", True)
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, name = key.split(".")
        if key in own or not (own and section == "method"):
            sections.setdefault(section, {})[name] = value
    try:
        config = Config.model_validate_json(json.dumps(sections), strict=True, context=GIVEN)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"][:2]))
        if key not in values and key in (*own, "method"):
            raise UserError(f"{key}: {error.errors()[0]['msg']}. Set it as {values['method.name']} needs.") from None
        if key not in values:
            raise UserError("The settings are nested too deeply, or hold text that is not Unicode.") from None
        raise _wrong_value(key, values[key], error) from None
    config._typed = frozenset(typed if is_preset else values)
    for settings, name in [
        (config.data, "shards"),
        (config.data, "features"),
        (config.data, "target_labels"),
        (config.run, "dir"),
        (config.model, "start_from"),
        (config.model, "pretrained"),
    ]:
        if isinstance(path := getattr(settings, name), Path):
            setattr(settings, name, Path(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises on "~x"
    config.data.target = config.data.target and printable(config.data.target)  # The form that shards store names in.
    if config.run.dir is None and config.data.shards and config.data.target:
        config.run.dir = _default_run_dir(config, _config_name(source) if source else config.data.shards.resolve().name)
    return config


def _is_another_kind(backbone: str | None, presets: str) -> bool:
    """A preset's rate belongs to its backbone: a ResNet's ruins a pretrained transformer."""
    if backbone in (None, "auto", presets):
        return False
    kinds = {(name in DIGIT_NETWORKS, is_transformer(name)) for name in (str(backbone), presets)}
    return len(kinds) > 1


def find_config(source: str | Path) -> Path:
    """A file, or else a preset: `pacs_r18`, `paper/pacs` and `configs/pacs_r18.json` all work from anywhere."""
    if Path(source).is_file():
        return Path(source)
    name = str(source).removeprefix("configs/").removesuffix(".json")
    if name not in preset_names():
        raise UserError(f"There is no configuration file or preset '{source}'. {suggest(name, preset_names())}")
    return PRESETS / f"{name}.json"


def preset_names() -> list[str]:
    files = [*PRESETS.glob("*.json"), *PRESETS.glob("paper/*.json")]
    return sorted(file.relative_to(PRESETS).with_suffix("").as_posix() for file in files)


def read_json(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UserError(f"{path} gives '{key}' twice. Keep one.")
            found[key] = value
        return found

    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of 1 MiB for a configuration. Check the path.")
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
            "JSON takes straight double quotes, no comments and no comma after a last item."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is nested too deeply or holds an endless number. Check the path.") from None


def flat_values(config: Config) -> dict[str, Any]:
    sections = config.model_dump(mode="json")
    return {f"{section}.{key}": value for section, settings in sections.items() for key, value in settings.items()}


def recipe_values(config: Config) -> dict[str, Any]:
    """The settings that may not change on resume."""
    changing = {key for key, field in KEYS.items() if MAY_CHANGE in field.metadata}
    return {key: value for key, value in flat_values(config).items() if key not in changing}


def _outside_keys(name: Any) -> dict[str, FieldInfo]:
    """None for a built-in method. To name another in a configuration is to ask for its import."""
    if not is_outside(name):
        return {}
    admit(name, "method.name")
    return {f"method.{key}": field for key, field in outside_class(name).Settings.model_fields.items()}


def _flattened(content: Any, source: str | Path) -> dict[str, Any]:
    example = '{"train": {"steps": 100}}'
    if not isinstance(content, dict):
        raise UserError(f"{source} must hold sections of settings, such as {example}.")
    values: dict[str, Any] = {}
    for section, settings in content.items():
        if section not in Config.model_fields:
            hint = our_setting(section) or suggest(section, Config.model_fields)
            raise UserError(f"{source} has an unknown section '{section}'. {hint}")
        if not isinstance(settings, dict):
            raise UserError(f"In {source}, '{section}' must hold settings, as in {example}.")
        values |= {f"{section}.{key}": value for key, value in settings.items()}
    return values


def _known(key: str, keys: dict[str, FieldInfo]) -> str:
    if key in keys:
        return key
    elsewhere = [known for known in keys if known.split(".")[1] == key.rpartition(".")[2]]
    hint = our_setting(key) or (f"Did you mean '{elsewhere[0]}'?" if elsewhere else suggest(key, keys))
    raise UserError(f"There is no setting '{key}'. {hint}")


def _split_override(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals or not text:
        raise UserError(f"'{override}' is not a setting. Write section.key=value, such as train.steps=100.")
    return key, text


def _parse_override(key: str, text: str, field: FieldInfo) -> Any:
    """A value is read by its key's type, so `data.target=2024` is a name and `train.steps=2024` a number."""
    if text == "null":
        return None
    is_list = any(get_origin(kind) in (list, tuple) for kind in (field.annotation, *get_args(field.annotation)))
    value = split_names(text.strip("[]")) if is_list else text
    adapter: TypeAdapter = TypeAdapter(field.rebuild_annotation())
    try:
        return adapter.dump_python(adapter.validate_python(value), mode="json")
    except ValidationError as error:
        raise _wrong_value(key, text, error) from None


def _wrong_value(key: str, value: Any, error: ValidationError) -> UserError:
    reasons = (problem["msg"] for problem in error.errors() if ".".join(map(str, problem["loc"][:2])) == key)
    messages = list(reasons) or [problem["msg"] for problem in error.errors()]
    wanted = dict.fromkeys(message.removeprefix("Input should be ").split(", unable")[0] for message in messages)
    remedy = f"It must be {' or '.join(wanted)}" if messages[0].startswith("Input should be ") else messages[0]
    return UserError(f"{key} cannot be {json.dumps(value, ensure_ascii=False)[:80]}. {remedy.rstrip('.')}.")


def _config_name(source: str | Path) -> str:
    """The paper's presets share their files' names with ours."""
    return ("paper-" if Path(source).parent.name == "paper" else "") + Path(source).stem


def _default_run_dir(config: Config, group: str) -> Path:
    target, method = safe_name(str(config.data.target)), safe_name(config.method.variant)
    method += "-labelled" * bool(config.data.target_labels) + "-continued" * bool(config.model.start_from)
    return Path("runs", group, f"{target}-{method}-seed{config.run.seed}")
