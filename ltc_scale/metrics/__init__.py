"""What a run tells the world: one record for each logged step, passed to every sink."""

from typing import Protocol

from pydantic import BaseModel

from ltc_scale.runs.history import Record


class RunFacts(BaseModel):
    """What does not change while a job runs."""

    run_dir: str
    method: str
    domains: list[str]
    """The target is last."""
    classes: int
    graph_nodes: int
    ranks: int
    first_step: int
    last_step: int


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self, ending: str) -> None:
        """`ending` is finished, stopped, non_finite, collapsed, ranks_disagree or failed."""
