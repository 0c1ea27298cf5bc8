"""A stored model as one fixed function of pixels."""

import torch
from torch import Tensor, nn

from ltc_scale.inference.folder import ModelCard
from ltc_scale.inference.folding import fold_batch_norm
from ltc_scale.method.head import LtCHead


class Classifier(nn.Module):
    """Maps RGB pixels [B, 3, side, side], from 0 to 1, to probabilities [B, K]. It stays on its first device."""

    def __init__(self, card: ModelCard, backbone: nn.Module, head: nn.Module, device: torch.device) -> None:
        super().__init__()
        fold_batch_norm(backbone)
        self.backbone = backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head = head.to(device)
        self.mean, self.std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (card.mean, card.std))
        self.knowledge = head.knowledge() if isinstance(head, LtCHead) else None
        # As training scores: a CPU stays in float32.
        self.bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def features(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.bf16):
            return self.backbone((pixels - self.mean) / self.std).float()

    def classify(self, features: Tensor) -> Tensor:
        logits = self.head(features) if self.knowledge is None else self.head(features, self.knowledge)
        return logits.softmax(1)
