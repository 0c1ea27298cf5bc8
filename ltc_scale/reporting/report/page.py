"""The page, put together. It has no script and fetches nothing."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ltc_scale.distributed.devices import device_for_inference
from ltc_scale.reporting.report import summary
from ltc_scale.reporting.report.colours import colours_of
from ltc_scale.reporting.report.curves import curves
from ltc_scale.reporting.report.findings import examine
from ltc_scale.reporting.report.runs import Run


def page(runs: list[Run], shards: Path | None, images: int, device: str | None) -> bytes:
    chosen = device_for_inference(device)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["embedded"] = lambda content, kind: f"data:image/{kind};base64,{b64encode(content).decode()}"
    colours, settings = colours_of(run.name for run in runs), summary.settings(runs)
    html = templates.get_template("page.html").render(
        colours=colours,
        results=summary.results(runs),
        settings=settings,
        differences=summary.differences(settings),
        curves=curves(runs, colours),
        findings={run.name: examine(run, shards, images, chosen) for run in runs},
    )
    return html.encode(errors="backslashreplace")
