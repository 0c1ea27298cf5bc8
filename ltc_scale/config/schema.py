"""Every configuration key, with its type, its default and its meaning."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Never

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr
from typing_extensions import TypeVar

from ltc_scale.method.settings import AnyMethodSettings, Section, Share, default_settings

Auto = TypeVar("Auto", bound=Literal["auto"], default=Literal["auto"])
"""Part of the recipe, and left to `resolve`, whose result has no such value in its type."""
AUTO: Any = "auto"
ByMachine = Literal["auto"]
"""Decided anew by each start, from the machine that it meets."""
MAY_CHANGE = "may change on resume"
Value = TypeVar("Value")
MayChange = Annotated[Value, MAY_CHANGE]
"""A setting that does not make the run a different one."""


class DataSettings(Section, Generic[Auto]):
    shards: MayChange[Path | None] = None
    """The folder that `ltc-scale shard` wrote."""
    stage: MayChange[Path | None] = None
    """A folder on each node's own disk, to which the shards are copied before training if they fit."""
    target: str | None = None
    """The domain to adapt to. Its labels, if it has any, serve scoring only."""
    sources: list[str] | None = None
    """The domains to learn from, as `a,b`. By default, every other domain that has labels."""
    target_labels: MayChange[Path | None] = None
    """A CSV of `path,label` for some of the target's images. They are trained on, and never scored."""
    image_size: Auto | Annotated[int, Field(ge=16, le=1024)] = AUTO
    """The side of the network's input. `auto` is 32 for the digit networks, 112 for fine-tuning on a CPU, and
    otherwise 224. For images of up to 64 px, a frozen stage takes 112, and a CPU's fine-tuning after it 64."""
    mirror: Auto | bool = AUTO
    """Whether augmentation flips images. `auto` does, unless the network is one for digits or mirrored source
    images lose their class, as text does."""
    # From this floor up, a crop is over half of each side, and so holds a pixel of even the thinnest image.
    smallest_crop: Annotated[float, Field(ge=0.35, le=1)] = 0.6
    """The least share of an image's area that a training view shows."""
    strong_sources: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of source images that get the strong augmentation."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    """The share of a source with no test split that is kept back to score it, up to 1,000 images."""
    source_images: Auto | PositiveInt | None = AUTO
    """On a frozen backbone, the most images of a class that are taken from a source. `auto` is 64 on a CPU, and all on
    a GPU."""
    features: MayChange[Path | None] = None
    """The folder that caches a frozen backbone's features. By default `~/.cache/ltc-scale/features`."""
    threads: MayChange[ByMachine | Annotated[int, Field(ge=1, le=256)]] = "auto"
    """DALI's threads on each rank. `auto` is the rank's share of the cores, up to 16."""


class ModelSettings(Section, Generic[Auto]):
    backbone: str = "auto"
    """`digits`, `digits_small`, `alexnet`, `resnet18`, `resnet50`, `resnet101`, `dinov2_small`, `dinov2_base`, or any
    name of timm's. `auto` is `dinov2_base` on a GPU and `dinov2_small` on a CPU; with `train.finetune=true`, it is
    `resnet50` and `resnet18`."""
    pretrained: Annotated[Auto | bool | Path, Field(union_mode="left_to_right")] = AUTO
    """`true`, `false` or a weights file. `auto` is `true`, except for the digit networks."""
    start_from: Path | None = None
    """An earlier run or model to begin from. It decides the backbone, and classes are matched by name."""
    batch_norm: Literal["per_domain", "pooled", "frozen"] = "per_domain"
    """Whose statistics BatchNorm uses. `source_only` has no target images, and so pools those of the sources."""


class TrainSettings(Section, Generic[Auto]):
    finetune: Auto | bool = AUTO
    """`false` keeps the backbone frozen and adapts on its features. `auto` does that first, and then fine-tunes on a
    GPU, or on a CPU if the features do not fit the data. Giving a backbone, its weights or BatchNorm, an image size, a
    length or a rate makes `true` the default."""
    teaching: Auto | Annotated[float, Field(ge=0, le=1)] = AUTO
    """The share of fine-tuning in which the frozen stage's surest answers serve as target labels. Above 0, that stage
    comes first. `auto` is 0.5 when `finetune=auto` goes on with a backbone whose frozen features fit, and
    otherwise 0: a poor teacher does harm."""
    fixed_stages: NonNegativeInt = 0
    """The backbone's first stages that fine-tuning leaves as they are, which spares their backward pass. A ResNet has
    its stem and four more, and a transformer its embedding and each block."""
    batch_per_domain: Auto | Annotated[int, Field(ge=2, le=8192)] = AUTO
    """Images of each domain, on each rank, in a batch. `auto` is 16, or 128 on a frozen backbone."""
    accumulate: Annotated[int, Field(ge=1, le=1024)] = 1
    """Batches for one step of the optimiser. Length and rate count them as one batch; BatchNorm does not."""
    epochs: Auto | PositiveFloat = AUTO
    """Passes over the largest domain. `auto` is 5 for fine-tuning on a CPU, and otherwise 20."""
    steps: PositiveInt | None = None
    """The length in steps. When given, it wins over `epochs`."""
    min_steps: PositiveInt = 300
    """A run whose length is in epochs takes at least this many steps, however large its batch."""
    max_steps: Auto | PositiveInt | None = AUTO
    """And at most this many. `auto` is no limit if `epochs` is given, else 50,000 for fine-tuning on a GPU and
    otherwise 2,000."""
    learning_rate: Auto | PositiveFloat = AUTO
    """The backbone's peak rate at `reference_batch`. `auto` is 2e-3 from a random start, 1e-4 for a pretrained
    convolutional network and 1e-5 for a pretrained transformer."""
    head_rate_factor: Auto | PositiveFloat = AUTO
    """The head's rate over the backbone's. `auto` brings the head to 1e-3 on a pretrained backbone, else it is 1."""
    reference_batch: PositiveInt = 16
    """The images of each domain, over all ranks, that the rate is for. The rate grows with the batch's square root."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """The rate's course after the warm-up."""
    warmup: Share = 0.05
    """The share of the run over which the rate rises from 0."""
    optimizer: Literal["adamw", "adam"] = "adamw"
    """`adam` adds the weight decay to the gradient, as the paper's code does."""
    weight_decay: NonNegativeFloat = 0.05
    """With `adamw` it spares biases and normalisation."""
    clip_norm: NonNegativeFloat = 5.0
    """The largest gradient norm; 0 for no clipping."""
    average: Share = 0.05
    """The weight average's horizon, as a share of the run; 0 keeps the last weights."""
    precision: MayChange[ByMachine | Literal["bf16", "fp16", "float32"]] = "auto"
    """Of the backbone in training. `auto` is bf16 wherever the GPU or CPU computes in it natively, and fp16 with loss
    scaling on other GPUs."""
    zero: MayChange[Annotated[int, Field(ge=0, le=2)]] = 0
    """DeepSpeed's ZeRO stage. At 1 the ranks divide the optimiser's state among them, and at 2 the gradients too."""
    recompute: MayChange[bool] = False
    """Keep few of the backbone's activations, and compute the others again for the backward pass."""
    compile: MayChange[ByMachine | bool] = "auto"
    """Compile the backbone and the method. `auto` does on a GPU, if that passes a rehearsal."""
    capture: MayChange[ByMachine | bool] = "auto"
    """On a GPU, replay the step as CUDA graphs. `auto` does, if that passes a rehearsal. Not with `zero`,
    `accumulate` or `recompute`."""
    rehearsal_timeout: MayChange[PositiveFloat] = 900
    """Seconds after which a rehearsal counts as failed."""
    checkpoint_every: MayChange[PositiveInt | None] = None
    """Steps between checkpoints. By default they go by `checkpoint_minutes`."""
    checkpoint_minutes: MayChange[PositiveFloat] = 5
    """Minutes between checkpoints, unless `checkpoint_every` is given."""
    keep_checkpoints: MayChange[Annotated[int, Field(ge=2)]] = 3
    """How many of the newest checkpoints are kept."""
    log_every: MayChange[PositiveInt] = 10
    """Steps between lines of `metrics.jsonl`."""
    evaluations: MayChange[PositiveInt] = 5
    """How often the model is scored, evenly over the run. The last time is on all images."""
    evaluation_images: MayChange[PositiveInt] = 500
    """Images of each domain in an evaluation before the last."""
    compare_every: MayChange[PositiveInt] = 200
    """Steps between checks that all ranks hold the same graph."""
    max_skipped: MayChange[PositiveInt] = 20
    """So many non-finite steps in a row stop the run."""
    stop_on_collapse: MayChange[bool] = True
    """Stop when target predictions use far fewer classes than the target seems to have."""
    timeout: MayChange[Annotated[float, Field(ge=2)]] = 300
    """Seconds without progress after which a rank counts as hung, and the job ends."""
    startup_timeout: MayChange[Annotated[float, Field(ge=2)]] = 3600
    """The same, while ranks meet, weights download and the first steps compile."""


class RunSettings(Section):
    dir: MayChange[Path | None] = None
    """The run's folder; the same command again resumes it. By default `runs/CONFIG/TARGET-METHOD-seedSEED`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Of the first weights, the order of images and their augmentation."""


class MonitoringSettings(Section):
    port: MayChange[Annotated[int, Field(ge=0, le=65535)] | None] = 9400
    """The first metrics port of a node: if it is busy, the next free one is taken. `null` serves no metrics."""
    host: MayChange[str] = "127.0.0.1"
    """The interface that the metrics endpoint listens on."""
    discovery: MayChange[Path | None] = Path("runs/targets")
    """The folder where a running job leaves its address for Prometheus; `null` for none."""
    trackers: MayChange[list[Literal["tensorboard", "wandb", "mlflow"]]] = Field(default=[])
    """Tools that get the metrics too, as `tensorboard,wandb`. Each needs the extra of its name."""
    linger: MayChange[NonNegativeInt] = 30
    """At most so many seconds are spent, at the end, waiting for a Prometheus that has been scraping to come again."""


class Config(Section, Generic[Auto]):
    data: DataSettings[Auto] = DataSettings()
    model: ModelSettings[Auto] = ModelSettings()
    method: AnyMethodSettings = default_settings()
    train: TrainSettings[Auto] = TrainSettings()
    run: RunSettings = RunSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
    _typed: frozenset[str] = PrivateAttr(frozenset())
    """The keys that the user gave, on the command line or in a file that is not a preset."""


if TYPE_CHECKING:
    Resolved = Config[Never]
else:
    Resolved = Config
