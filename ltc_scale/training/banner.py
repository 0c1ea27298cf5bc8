"""What a job says of itself when it starts."""

import torch

from ltc_scale.reporting.records import RunFacts
from ltc_scale.training.assembly import Job
from ltc_scale.training.plan import Cursor


def run_facts(job: Job, cursor: Cursor) -> RunFacts:
    classes = len(job.task.manifest.classes)
    return RunFacts(
        run_dir=str(job.config.run.dir),
        method=job.config.method.name,
        domains=job.task.domains,
        classes=classes,
        graph_nodes=classes * len(job.task.domains) if job.config.method.uses_graph else 0,
        ranks=job.ranks.world,
        first_step=cursor.step,
        last_step=cursor.step + job.plan.steps_left(cursor),
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def banner(job: Job, facts: RunFacts) -> str:
    config, plan = job.config, job.plan
    graph = f", a graph of {facts.graph_nodes:,} nodes" if facts.graph_nodes else ""
    warning = " (TRAINS ON THE TARGET'S LABELS)" if facts.method == "oracle" else ""
    lines = {
        "task": f"{', '.join(job.task.sources)} → {job.task.target}; {facts.classes} classes",
        "method": f"{facts.method}{warning}{graph}",
        "backbone": f"{config.model.backbone} at {job.loader.side} px, "
        f"{'pretrained' if config.model.pretrained else 'from a random start'}",
        "ranks": f"{facts.ranks} on {device_name(job.ranks.device)}, in {job.learner.precision}",
        "step": ", ".join(name if on else f"not {name}" for name, on in job.step.path._asdict().items()),
        "batch": f"{plan.global_batch} images a domain ({config.train.batch_per_domain} on each rank)",
        "length": f"{facts.last_step:,} steps, {plan.steps * plan.global_batch / plan.largest_domain:.3g} epochs"
        + (f"; resuming after step {facts.first_step:,}" if facts.first_step else ""),
        "rate": f"{plan.learning_rate:.2g} at its peak, {config.train.schedule}",
        "folder": facts.run_dir,
    }
    return "\n".join(f"{name:9}{text}" for name, text in lines.items())
