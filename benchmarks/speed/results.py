"""The benchmark's figures, as runs/bench.json holds them and as a table."""

from pathlib import Path

from pydantic import BaseModel, computed_field

from benchmarks.speed.stopwatch import Timing

BENCH_FILE = Path("runs/bench.json")
HEADER = (
    "| Contender | Images/s (spread) | Views/s | Ours ÷ this | Step alone, images/s (spread) | Data wait | Warm-up "
    "| GPU memory |\n|---|---|---|---|---|---|---|---|"
)


class Measurement(BaseModel):
    end_to_end: Timing
    step_alone: Timing
    gpu_memory_bytes: int | None
    notes: list[str]

    def __add__(self, later: "Measurement") -> "Measurement":
        timings = {"end_to_end": self.end_to_end + later.end_to_end, "step_alone": self.step_alone + later.step_alone}
        return self.model_copy(update=timings)


class WorkloadResult(BaseModel):
    images_per_step: int
    """On all ranks together, each counted once however many views show it."""
    views_per_step: int
    contenders: dict[str, Measurement | None]
    """None for one that ran out of memory."""

    def images_per_second(self, part: str) -> dict[str, float | None]:
        return {
            name: self.images_per_step / getattr(found, part).median if found else None
            for name, found in self.contenders.items()
        }

    def row(self, name: str) -> str:
        if (found := self.contenders[name]) is None:
            return f"| `{name}` | out of memory |" + " |" * 6
        ours, whole = self.contenders.get("ours"), found.end_to_end
        cells = [
            f"`{name}` ({', '.join(found.notes)})",
            self._rate(whole),
            f"{self.views_per_step / whole.median:,.0f}",
            f"{whole.median / ours.end_to_end.median:.2f}" if ours else "",
            self._rate(found.step_alone),
            f"{whole.data_wait_share:.1%}",
            f"{whole.warm_up_seconds:.1f} s",
            "" if found.gpu_memory_bytes is None else f"{found.gpu_memory_bytes / 1e9:.1f} GB",
        ]
        return f"| {' | '.join(cells)} |"

    def _rate(self, timing: Timing) -> str:
        seconds = (timing.median, max(timing.steps), min(timing.steps))
        median, low, high = (self.images_per_step / time for time in seconds)
        return f"{median:,.0f} ({low:,.0f}–{high:,.0f})"


class BenchResult(BaseModel):
    device: str
    ranks: int
    cores_per_rank: int
    load_before: float
    clock: str
    overrides: list[str]
    workloads: dict[str, WorkloadResult] = {}

    @computed_field
    def end_to_end(self) -> dict[str, float | None]:
        """Images per second on the first workload."""
        return next(iter(self.workloads.values())).images_per_second("end_to_end")

    @computed_field
    def step_alone(self) -> dict[str, float | None]:
        return next(iter(self.workloads.values())).images_per_second("step_alone")


def measured_step_seconds(path: Path) -> float | None:
    """Our ResNet-101 step on one GPU, if the benchmark has measured it."""
    if not path.exists():
        return None
    result = BenchResult.model_validate_json(path.read_bytes())
    workload = (
        result.workloads.get("resnet101")
        if result.device != "cpu" and result.ranks == 1 and result.clock == "wall"
        else None
    )
    ours = workload.contenders.get("ours") if workload else None
    return ours.end_to_end.median if ours else None
