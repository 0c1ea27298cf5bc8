"""The page, put together from what each run's model shows. It has no script and fetches nothing."""

from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import ImageSet, open_split, scoring_split
from ltc_scale.distributed.devices import device_for_inference
from ltc_scale.errors import note
from ltc_scale.inference.evaluation import all_features, was_labelled
from ltc_scale.inference.model import Model, load_model
from ltc_scale.inference.scoring import probabilities
from ltc_scale.report import summary
from ltc_scale.report.curves import curves
from ltc_scale.report.drawing import colours_of, domain_colours
from ltc_scale.report.graph import MAX_NODES, POINTS, HeatMap, Leaning, embedding, heat_map, leanings
from ltc_scale.report.groups import Group, target_groups
from ltc_scale.report.mistakes import Mistakes, mistakes
from ltc_scale.report.summary import Run
from ltc_scale.storage import DamagedError

MOST_GROUPED = 10_000
UNFINISHED = "The run has not finished, so it has no model yet."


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


@dataclass
class Findings:
    """A part that cannot be made, for lack of a graph or of the shards, gives its reason."""

    classes: list[str] = field(default_factory=list)
    colours: dict[str, str] = field(default_factory=dict)
    heat_map: HeatMap | None = None
    leanings: list[Leaning] = field(default_factory=list)
    embedding: bytes | None = None
    mistakes: Mistakes | None = None
    groups: list[Group] = field(default_factory=list)
    why_no_graph: str = ""
    why_no_images: str = ""


def examine(run: Run, shards: Path | None, limit: int, device: torch.device) -> Findings:
    if run.result is None:
        return Findings(why_no_graph=UNFINISHED, why_no_images=UNFINISHED)
    model = load_model(run.folder, device=device)
    findings = Findings(model.classes, domain_colours(model.domains))
    _add_graph(findings, model)
    try:
        _add_images(findings, run, model, _scoring_images(run, model, shards), limit)
    except (DamagedError, OSError) as error:
        findings.why_no_images = f"The run's images are not at hand; if they have moved, give --shards DIR. {error}"
        note(f"{run.name}: {findings.why_no_images}")
    return findings


def _add_graph(findings: Findings, model: Model) -> None:
    method = model.classifier.method
    if not (nodes := method.nodes):
        findings.why_no_graph = "This run's method has no graph."
    elif nodes > MAX_NODES:
        findings.why_no_graph = f"The graph has {nodes:,} nodes, over the limit of {MAX_NODES:,} for drawing."
    else:
        adjacency = method.adjacency()
        findings.heat_map = heat_map(adjacency, model.domains)
        findings.leanings = leanings(adjacency, model.domains, model.classes)


def _scoring_images(run: Run, model: Model, given: Path | None) -> dict[str, ImageSet]:
    for folder in filter(None, [given, run.config.data.shards]):
        if (manifest := Manifest.load(folder)).checksum() == run.data_checksum:
            numbers = np.array(
                [model.classes.index(name) if name in model.classes else -1 for name in manifest.classes]
            )
            splits = {name: open_split(folder, manifest, name, scoring_split(manifest, name)) for name in model.domains}
            return {name: images.relabelled(numbers) for name, images in splits.items()}
    raise DamagedError(f"{folder} holds other data now.")


def _add_images(findings: Findings, run: Run, model: Model, images: dict[str, ImageSet], limit: int) -> None:
    """Shards are shuffled, so a domain's first images are a fair sample."""
    *sources, target = model.domains
    points, features = min(limit, max(1, POINTS // len(images))), {}
    for source in sources:
        source_model = load_model(run.folder, device=model.device, domain=source)
        features[source] = all_features(source_model, images[source].select(slice(points)))
    labelled = images[target].labelled().select(slice(limit))
    sample, scored = images[target].select(slice(limit)), labelled.select(~was_labelled(model, labelled))
    found = all_features(model, sample)
    features[target] = found[:points]
    chances = probabilities(model.classifier.predictor, found)
    grouped = model.classifier.method.points(found[:MOST_GROUPED])
    findings.groups = target_groups(sample, model.classes, grouped, chances.argmax(1))
    if not len(scored):
        scored = sample.with_only_labels({})
    elif (rows := sample.rows_of(scored)) is not None:
        chances = chances[torch.from_numpy(rows)]
    else:
        chances = probabilities(model.classifier.predictor, all_features(model, scored))
    findings.mistakes = mistakes(scored, model.classes, *chances.topk(2))
    findings.embedding = embedding({name: part.cpu().numpy() for name, part in features.items()}, findings.colours)
