"""LtC-MSDA's settings, apart from its code so that reading a configuration does not import torch."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ltc_scale.method.settings import CommonSettings, Share


class MethodSettings(CommonSettings):
    graph: bool = True
    """`false` removes the graph and its losses, for comparison."""
    target_graph: bool = True
    """Whether fine-tuning ends as the frozen stage does: the target's images join the graph, and correct each other."""
    distance: Literal["cosine", "mean_square"] = "cosine"
    """In the kernel: between centred features of unit length, or the mean squared difference of raw features."""
    sigma: Literal["auto"] | PositiveFloat = "auto"
    """The kernel's bandwidth. `auto` follows the distance from source images to their own class's prototypes."""
    neighbours: Literal["auto", "all"] | PositiveInt = "auto"
    """Edges that a node keeps, the nearest first. `auto` is the number of domains."""
    normalise: bool = True
    """Whether a prototype's row of the adjacency is divided by its sum."""
    beta: Share = 0.7
    """The decay of the prototypes' moving average."""
    relation_scale: Literal["relative", "paper"] = "relative"
    """`relative` divides the global loss by K and the local loss by the features' mean squared length."""
    global_weight: NonNegativeFloat = 1.0
    """λ₁, the weight of the global relation loss."""
    local_weight: NonNegativeFloat = 0.1
    """λ₂, the weight of the local relation loss."""
    prototype_weight: NonNegativeFloat = 0.1
    """The weight of the prototypes' classification loss."""
    edge_weight: NonNegativeFloat = 1.0
    """The weight of the loss that draws an image's edges to its own class in every domain."""
    vote: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The prototypes' share in a pseudo-label; the rest is the classifier's."""
    entropy_weight: NonNegativeFloat = 0.0
    """The weight of the entropy of target predictions."""
    self_training_weight: NonNegativeFloat = 1.0
    """The weight with which a weak view's pseudo-label teaches a strong view. At 0 there is no strong view."""
    pseudo_labels: Literal["adaptive", "entropy"] = "adaptive"
    """Which pseudo-labels count: those over a threshold that adapts, or those whose entropy is under 0.5."""
    strictness: Share = 0.5
    """The adaptive threshold is the target's mean confidence to the power of 1 − this. 0 suits a random start."""
    alignment: Annotated[float, Field(ge=0, le=1)] = 0.0
    """How far pseudo-labels are pulled towards even class shares: 0 not at all, 1 fully."""
    follow_shares: bool = True
    """Whether a target whose classes are clearly uneven has the sources drawn by its shares, and alignment fade."""
    balance_sources: bool = True
    """Whether the sources' class shares are kept out of the classifier, by adding their logarithm in its loss."""

    @property
    def variant(self) -> str:
        return self.name if self.graph else f"{self.name}-no_graph"
