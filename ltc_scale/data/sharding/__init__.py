"""Writing shards. The defaults are here so that `--help` imports nothing heavy."""

from pathlib import Path

SHORTER_SIDE = 320
MAX_UNREADABLE_PERCENT = 1.0


def recipe_files() -> dict[str, Path]:
    """The recipes that come with the package, by name."""
    return {path.stem: path for path in sorted((Path(__file__).parents[2] / "recipes").glob("*.json"))}
