"""What a run says of itself as it starts."""

import math

from ltc_scale.backbones.names import DIGIT_NETWORKS
from ltc_scale.distributed.devices import device_name
from ltc_scale.metrics import RunFacts
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.training.assembly import Job


def run_facts(job: Job, cursor: Cursor) -> RunFacts:
    classes = len(job.task.classes)
    return RunFacts(
        run_dir=str(job.config.run.dir),
        method=job.config.method.name,
        domains=job.task.domains,
        classes=classes,
        graph_nodes=job.learner.method.nodes,
        ranks=job.ranks.world,
        first_step=cursor.step,
        last_step=cursor.step + job.plan.steps_left(cursor),
    )


def banner(job: Job, facts: RunFacts) -> str:
    config, plan = job.config, job.plan
    graph = f", a graph of {facts.graph_nodes:,} nodes" if facts.graph_nodes else ""
    warning = " (TRAINS ON THE TARGET'S LABELS)" if job.source.layout.target_labels else ""
    start = (
        "frozen" if not config.train.finetune else "pretrained" if config.model.pretrained else "from a random start"
    )
    if config.model.start_from:
        start = f"{'frozen, ' * (not config.train.finetune)}from {config.model.start_from}"
    precision = job.learner.precision if config.train.finetune else "float32 after the pass"
    times = f", {config.train.accumulate} times a step" * (config.train.accumulate > 1)
    lines = {
        "task": f"{', '.join(job.task.sources)} → {job.task.target}; {facts.classes} classes",
        "method": f"{facts.method}{warning}{graph}",
        "backbone": f"{config.model.backbone} at {config.data.image_size} px, {start}",
        "ranks": f"{facts.ranks} on {device_name(job.ranks.device)}, in {precision}"
        + f", ZeRO stage {config.train.zero}" * bool(config.train.zero),
        "step": ", ".join(name if on else f"not {name}" for name, on in job.step.path._asdict().items()),
        "batch": f"{plan.global_batch} images a domain ({config.train.batch_per_domain} on each rank{times})",
        "length": f"{facts.last_step:,} steps, {plan.steps * plan.global_batch / plan.largest_domain:.3g} epochs"
        + (f"; resuming after step {facts.first_step:,}" if facts.first_step else ""),
        "rate": f"{plan.learning_rate:.2g} at its peak, {config.train.schedule}",
        "folder": facts.run_dir,
    }
    notes = list(job.roles.notes)
    if config.train.finetune and not config.data.mirror and config.model.backbone not in DIGIT_NETWORKS:
        lines["backbone"] += "; images are not mirrored"
    if not config.train.steps and plan.steps == config.train.min_steps and config.train.finetune:
        enough = math.ceil(config.train.epochs * plan.largest_domain / plan.steps / (plan.global_batch / facts.ranks))
        if facts.ranks > enough:
            notes.append(
                f"The run is at its floor of {plan.steps:,} steps, so more than {enough} ranks see more images but "
                "finish no sooner. To trade accuracy for time, lower train.min_steps."
            )
    if config.data.image_size > (stored := job.task.manifest.shorter_side):
        notes.append(
            f"The shards hold images of at most {stored} px on their shorter side, so inputs of "
            f"{config.data.image_size} px show no more detail. Shard again with --shorter-side "
            f"{config.data.image_size}."
        )
    return "\n".join(f"{name:9}{text}" for name, text in [*lines.items(), *(("note", text) for text in notes)])
