"""A seeded property: ids follow their tokens, however a model lays them out and repeats itself."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxprecision
from tests.replay.models import HIDDEN, Sparse, random_ids
from tests.support.helpers import error, slow


def _flat(run, x):
    return run(x.flatten(0, 1)).view_as(x)


def _in_chunks(axis, count):
    return lambda run, x: torch.cat([run(part) for part in x.chunk(count, axis)], axis)


def _turned(layout):
    return lambda run, x: layout(run, x.transpose(0, 1).contiguous()).transpose(0, 1)


LAYOUTS = [
    lambda run, x: run(x),
    _flat,
    _in_chunks(0, 2),
    _in_chunks(1, 2),
    lambda run, x: _in_chunks(0, 3)(run, x.flatten(0, 1)).view_as(x),
    lambda run, x: torch.cat([_flat(run, part) for part in x.split(3, 1)], 1),
]
LAYOUTS += [_turned(layout) for layout in LAYOUTS[:5]]


class Generated(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.embed = nn.Embedding(50, HIDDEN)
        self.layers = nn.ModuleList(Sparse() for _ in range(choose([1, 2])))
        self.turns = [*self.layers, *[self.layers[0]] * choose([0, 1])]
        self.layouts = [choose(LAYOUTS) for _ in self.layers]
        self.layouts += self.layouts[:1]
        self.reentrant = choose([None, False, True])
        self.around = choose(["router", "layer", "model"])

    def saving(self, level, function):
        if self.reentrant is None or level != self.around or not torch.is_grad_enabled():
            return function
        return lambda x: checkpoint(function, x, use_reentrant=self.reentrant)

    def body(self, x):
        for layer, layout in zip(self.turns, self.layouts, strict=False):
            run = self.saving("router", layer)
            x = self.saving("layer", lambda x, run=run, layout=layout: layout(run, x))(x)
        return x

    def forward(self, tokens):
        return self.saving("model", self.body)(self.embed(tokens))


def reference(model, weights, tokens, ids):
    """Return the output in float64 with no layout, and the ids that it used."""
    x, used = weights["embed.weight"][tokens], []
    for turn, layer in enumerate(model.turns):
        name = f"layers.{list(model.layers).index(layer)}"
        scores = (x @ weights[f"{name}.gate.weight"].T).softmax(-1)
        used.append(scores.topk(2)[1] if ids is None else ids[:, :, turn])
        experts = weights[f"{name}.experts"][used[-1]]
        x = x + (scores.gather(-1, used[-1])[..., None] * experts).sum(-2) * x.tanh()
    return x, torch.stack(used, 2)


@pytest.mark.parametrize("seed", [*range(40), *map(slow, range(40, 400))])
def test_each_token_meets_its_experts_and_gives_their_gradients(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    model = Generated(choose)
    fxprecision.apply(model, (torch.randint(50, (4, 6)),))
    weights = {n: p.detach().double().requires_grad_() for n, p in model.named_parameters()}
    pending, together = [], choose([False, True])
    for _ in range(3):
        tokens = torch.randint(50, choose([(4, 6), (6, 6), (2, 9), (5, 7)]))
        given = choose([None, *[random_ids(*tokens.shape, len(model.turns))] * 2])
        want, ids = reference(model, weights, tokens, given)
        with fxprecision.record_routing(model) as routing:
            if given is None:
                got = model(tokens)
            else:
                with fxprecision.replay_routing(model, given):
                    got = model(tokens)
        assert error(got, want) < 1e-5
        assert torch.equal(routing.ids, ids)
        seed_gradient = torch.randn_like(got)
        (want * seed_gradient).sum().backward()
        pending.append((got * seed_gradient).sum())
        if not together and choose([False, True]):
            pending.pop(choose(range(len(pending)))).backward()
    for loss in [sum(pending)] if together else pending[:: choose([1, -1])]:
        loss.backward()
    for name, parameter in model.named_parameters():
        assert error(parameter.grad, weights[name].grad) < 1e-4, name
