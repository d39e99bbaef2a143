"""A random MoE language model without attention, for the demo and the decode benchmark."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.shapes import Head, Model, Router, random_weight


class Layer(nn.Module):
    def __init__(self, model: Model, inner: int, device: str) -> None:
        super().__init__()
        self.router = Router(model, torch.bfloat16, device)
        self.mixer = random_weight(model.hidden, model.hidden, torch.bfloat16, device)
        self.up = random_weight(model.experts * inner, model.hidden, torch.bfloat16, device)
        self.down = random_weight(model.experts * inner, model.hidden, torch.bfloat16, device)

    def forward(self, x: Tensor, form: str) -> Tensor:
        x = x + F.linear(F.rms_norm(x, x.shape[-1:]), self.mixer)
        normed = F.rms_norm(x, x.shape[-1:])
        weights, ids = self.router(normed, form)
        up, down = (
            w.view(self.router.model.experts, -1, x.shape[-1])[ids] for w in (self.up, self.down)
        )
        inner = F.silu((up * normed[:, None, None]).sum(-1)) * weights.to(x.dtype)[..., None]
        return x + (inner[..., None] * down).sum((1, 2))


class TinyMoE(nn.Module):
    def __init__(self, model: Model, layers: int, inner: int, device: str) -> None:
        super().__init__()
        self.embed = nn.Embedding(
            model.vocabulary, model.hidden, device=device, dtype=torch.bfloat16
        )
        self.layers = nn.ModuleList(Layer(model, inner, device) for _ in range(layers))
        self.head = Head(model, device)

    def forward(self, ids: Tensor, form: str = "bf16") -> Tensor:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, form)
        return self.head(4 * F.rms_norm(x, x.shape[-1:]), form)  # logits as wide as a real model's
