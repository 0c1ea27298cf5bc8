"""Print every setting with its type, default and meaning, and the presets' names."""

import argparse
import json
from typing import Any

INTRODUCTION = """\
# Configuration

This page is the output of `ltc-scale config`.

A configuration is a JSON file of sections, such as `{"train": {"steps": 100}}`, or a preset's name. Any key can also
be given on the command line, where it wins. An unknown key is an error. Keys marked † may change on resume.

    ltc-scale train --config pacs_r18 data.target=cartoon train.steps=100
"""
TYPE_NAMES = {"boolean": "`true` or `false`", "null": "`null`", "array": "list of names", "string": "text"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The output is Markdown, with a line for each key: search it with grep."


def config(arguments: argparse.Namespace) -> None:
    """Print every setting with its type, default and meaning, and the presets' names."""
    print(reference(), end="")


def reference() -> str:
    from ltc_scale.config.loading import preset_names
    from ltc_scale.config.schema import MAY_CHANGE, Config

    lines = [INTRODUCTION, "## Presets", "", *(f"- `{name}`" for name in preset_names())]
    for section, settings in Config():
        lines += ["", f"## {section}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        for key, schema in settings.model_json_schema()["properties"].items():
            meaning = " ".join(schema.get("description", "").split()).replace("|", "\\|")
            mark = " †" * (MAY_CHANGE in type(settings).model_fields[key].metadata)
            lines.append(f"| `{section}.{key}`{mark} | {_type(schema)} | {_literal(schema['default'])} | {meaning} |")
    return "\n".join(lines) + "\n"


def _type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return " or ".join(map(_literal, schema.get("enum") or [schema["const"]]))
    name = "path" if schema.get("format") == "path" else TYPE_NAMES.get(schema["type"], schema["type"])
    bounds = " and ".join(f"{sign} {schema[bound]}" for bound, sign in BOUNDS.items() if bound in schema)
    return f"{name} {bounds}".strip()


def _literal(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
