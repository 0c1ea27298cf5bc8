"""The `ltc-scale` command: arguments in, one call out."""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Sequence

from ltc_scale.errors import ReportedError, UserError
from ltc_scale.memory import explain_lack_of_memory

COMMANDS = {
    "demo": "ltc_scale.demo.command",
    "shard": "ltc_scale.data.sharding.command",
    "train": "ltc_scale.training.command",
    "check": "ltc_scale.training.check_command",
    "weights": "ltc_scale.backbones.weights_command",
    "predict": "ltc_scale.inference.predict_command",
    "evaluate": "ltc_scale.inference.evaluate_command",
    "export": "ltc_scale.inference.export_command",
    "report": "ltc_scale.reporting.report.command",
    "sweep": "ltc_scale.sweep.command",
    "config": "ltc_scale.config.reference",
}
"""Each module has `add_arguments(parser)` and `run(arguments)`, and imports nothing heavy until `run`."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ltc-scale", description="Multi-source domain adaptation with LtC-MSDA.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module_name in COMMANDS.items():
        module = importlib.import_module(module_name)
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words or ["--help"])
    # Intermixed, so that settings and paths may stand on either side of an option.
    arguments = commands.choices[words[0]].parse_intermixed_args(words[1:])
    try:
        return importlib.import_module(COMMANDS[words[0]]).run(arguments) or 0
    except ReportedError:
        time.sleep(1)  # The first exit makes a launcher end all ranks, the one that is speaking among them.
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if not (message := explain_lack_of_memory(error, words[0]) or _explain(error)):
            raise
        print(f"Error: {message}", file=sys.stderr)
        return 1


def _explain(error: Exception) -> str | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. Check the path, its permissions and free space."
    return str(error) if isinstance(error, UserError) else None
