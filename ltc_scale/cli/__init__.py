"""The `ltc-scale` command: arguments in, one call out."""

import argparse
import os
import sys
from collections.abc import Sequence

from ltc_scale.cli import config, demo, labels, models, shard, sweep, training
from ltc_scale.config.other_tools import our_setting
from ltc_scale.errors import ReportedError, UserError, note
from ltc_scale.host import explain_lack_of_memory

COMMANDS = {
    "demo": demo,
    "shard": shard,
    **dict.fromkeys(["train", "check", "weights"], training),
    **dict.fromkeys(["predict", "evaluate", "export", "report"], models),
    "suggest": labels,
    "sweep": sweep,
    "config": config,
}
"""Each module has `NAME_arguments(parser)` and `NAME(arguments)`, and imports nothing heavy before the latter."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ltc-scale", description="Multi-source domain adaptation with LtC-MSDA.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = getattr(module, name).__doc__
        getattr(module, f"{name}_arguments")(commands.add_parser(name, help=summary, description=summary))
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words or ["--help"])
    # Intermixed, so that settings and paths may stand on either side of an option.
    arguments, unknown = commands.choices[words[0]].parse_known_intermixed_args(words[1:])
    if unknown:
        hint = our_setting(unknown[0].partition("=")[0]) if "overrides" in arguments else ""
        commands.choices[words[0]].error(f"unrecognized arguments: {' '.join(unknown)}. {hint}".strip())
    try:
        return getattr(COMMANDS[words[0]], words[0])(arguments) or 0
    except ReportedError:
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        note("Interrupted.")
        return 130
    except Exception as error:
        if not (message := explain_lack_of_memory(error, words[0]) or _explain(error)):
            raise
        note(f"Error: {message}")
        return 1


def _explain(error: Exception) -> str | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. Check the path, its permissions and free space."
    return str(error) if isinstance(error, UserError) else None
