"""A training run, and the same model with its sites patched by hand."""

import copy

import torch
import torch.nn.functional as F


def _in_fp32(layer):
    layer.forward = lambda x: F.linear(x.float(), layer.weight.float())


def by_hand(model):
    twin = copy.deepcopy(model)
    for layer in (twin.lm_head, *(block.gate for block in twin.layers)):
        _in_fp32(layer)
    return twin


def losses_of(model, share=slice(None), steps=20):
    """Train on one fixed batch, or on a rank's `share` of it."""
    ids = torch.randint(95, (4, 8), generator=torch.Generator().manual_seed(1))
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for _ in range(steps):
        loss = model(ids[share], ids.roll(1, 1)[share])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses
