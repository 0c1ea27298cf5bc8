"""Methods from outside the package, as MODULE:CLASS. Only one that the user has named is ever imported.

A model or run folder may come from anyone, so the name that it holds is no reason to run code.
"""

import os
import sys
import traceback
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ltc_scale.errors import UserError

if TYPE_CHECKING:
    from ltc_scale.method.interface import Method

NAMED = "LTC_SCALE_NAMED_METHODS"
"""The names are kept in the environment, so that they hold in the processes that this one starts: a rehearsal's."""


def is_outside(name: object) -> bool:
    module, _, attribute = name.partition(":") if isinstance(name, str) else ("", "", "")
    return all(part.isidentifier() for part in [*module.split("."), attribute])


def is_named(name: str) -> bool:
    return name in os.environ.get(NAMED, "").split()


def admit(name: str, given_as: str) -> None:
    """Import a method that the user has named, in the setting or option `given_as`."""
    if not is_outside(name):
        raise UserError(f"{given_as} cannot be '{name}'. It takes MODULE:CLASS, and a built-in method needs none.")
    try:
        _imported(name)
    except UserError as error:
        raise UserError(f"{given_as} is {name}, but {error}") from None
    if not is_named(name):
        os.environ[NAMED] = f"{os.environ.get(NAMED, '')} {name}".strip()


def outside_class(name: str) -> "type[Method]":
    if not is_named(name):
        raise UserError(
            f"This was trained with {name}, a method from outside ltc-scale, and opening a folder never imports code. "
            f"If you trust that module, name it: --method {name}, or load_model(..., method='{name}')."
        )
    return _imported(name)


@cache
def _imported(name: str) -> "type[Method]":
    module_name, _, attribute = name.partition(":")
    # Last, so that no file in the current folder takes a library's place.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = import_module(module_name)
    except Exception as error:  # The user's module may raise anything.
        raise UserError(_import_failure(module_name, error)) from None

    from ltc_scale.method.interface import Method
    from ltc_scale.method.settings import CommonSettings

    found = getattr(module, attribute, None)
    if not (isinstance(found, type) and issubclass(found, Method)):
        place = getattr(module, "__file__", None) or module_name
        raise UserError(f"{place} has no subclass of ltc_scale.Method called {attribute}. Check both names.")
    if not (isinstance(found.Settings, type) and issubclass(found.Settings, CommonSettings)):
        raise UserError("its Settings are of another type. Derive them from ltc_scale.CommonSettings.")
    return found


def _import_failure(module_name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return f"there is no module '{error.name}'. Run from its folder, put that on PYTHONPATH, or install it."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" in {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"importing it fails{place}: {type(error).__name__}: {error}. Mend that first."
