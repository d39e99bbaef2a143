"""The models inside the stored files. The pickles name these classes, so they may not move.

`python -m tests.released.model` wrote each release's folder, with that release on the path:
commit 4822496 for 0.1.0, 890fa73 for 0.2.0, and 6ba6ee8 for 0.3.0.
"""

import functools
import json
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fxprecision

HERE = Path(__file__).parent
PRESETS = "accurate bf16 fp32-lm-head glm-4.5 native-lm-head nemotron-h reproducible"


class Experts(nn.Module):
    """Enough calls for the binding to pause here, and to hand the top-k weights over."""

    def __init__(self):
        super().__init__()
        self.scales = nn.Parameter(torch.randn(8, 32))

    def forward(self, x, weights, ids):
        for slot in range(2):
            x = x + x.tanh() * self.scales[ids[:, slot]] * weights[:, slot, None]
        return x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 8, bias=False), Experts()

    def forward(self, x):
        logits = self.gate(x)
        scores = logits.sigmoid()
        ids = (scores + self.shift).topk(2).indices
        return self.experts(x, scores.gather(1, ids).to(logits.dtype), ids), ids


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer, self.lm_head = nn.Embedding(48, 32), Layer(), nn.Linear(32, 48)
        self.bfloat16().layer.register_buffer("shift", torch.randn(8) / 50)

    def forward(self, tokens):
        x, ids = self.layer(self.embed(tokens))
        logits = F.linear(x.float(), self.lm_head.weight.float(), self.lm_head.bias.float())
        return torch.tanh(logits / 30) * 30, ids, x


class Grouped(nn.Module):
    """Three selections, of which the last is the choice, and casts to both kinds of dtype."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 8, bias=False), Experts()
        self.bfloat16()

    def forward(self, x):
        logits = self.gate(x)
        scores = logits.to(torch.float32).sigmoid()
        groups = scores.view(-1, 4, 2).topk(2).values.sum(-1)
        opened = torch.zeros_like(groups).scatter(1, groups.topk(2).indices, 1.0)
        ids = scores.masked_fill(opened.repeat_interleave(2, 1) == 0, 0.0).topk(2).indices
        start = torch.zeros(x.shape, dtype=logits.dtype)
        return start + self.experts(x, scores.gather(1, ids).to(logits.dtype), ids), ids


class Ops(nn.Module):
    """A bound model, and each public function."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        x, head = self.model.embed(tokens), self.model.lm_head.weight
        return (
            *self.model(tokens),
            fxprecision.linear(x, head, softcap=2.0),
            *fxprecision.route(x, self.model.layer.gate.weight, 2, groups=2, renormalize=True),
            *fxprecision.log_probs(x, head, tokens, temperature=0.7, entropy=True),
        )


def write():
    torch.manual_seed(0)
    model, tokens, folder = Model(), torch.arange(12), HERE / fxprecision.__version__
    folder.mkdir(exist_ok=True)
    contract = {"op": "aten::addmv", "arguments": {"vec": "like:mat"}}
    rules = [{"role": "router", "targets": ["layer.gate"]}, {"role": "lm_head"}]
    handle = fxprecision.apply(model, (tokens,), policy={"rules": rules, "contracts": [contract]})
    for site in handle.report.sites:
        site.source = None  # it names the writer's folders
    torch.save(model, folder / "bound.pt")
    program = torch.export.export(Ops(model), (tokens,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the writer's folders
    torch.export.save(program, folder / "exported.pt2")
    torch.save([t.detach() for t in Ops(model)(tokens)], folder / "values.pt")
    policies = {name: name for name in PRESETS.split()} | {"every-field": HERE / "every-field.yaml"}
    prints = {name: fxprecision.Policy.load(each).fingerprint for name, each in policies.items()}
    (folder / "fingerprints.json").write_text(json.dumps(prints, indent=1) + "\n")
    (folder / "names.json").write_text(json.dumps(fxprecision.__all__) + "\n")
    if hasattr(fxprecision, "record_routing"):
        write_routing(folder)
    if fxprecision.__version__ >= "0.3":
        write_bitwise(folder)


@torch.no_grad()
def write_routing(folder):
    """A bound router, the ids that it recorded on one input, and its replay of them on another."""
    model, (x, other) = Grouped(), torch.randn(2, 6, 32).bfloat16()
    handle = fxprecision.apply(model, (x,))
    for site in handle.report.sites:
        site.source = None  # it names the writer's folders
    with fxprecision.record_routing(model) as routing:
        free = model(x)
    with fxprecision.replay_routing(model, routing.ids):
        replayed = model(other)
    torch.save((model, x, free, routing.ids, other, replayed), folder / "routing.pt")


@torch.no_grad()
def write_bitwise(folder):
    """A model with a rule for its body, a finding and a `forward` of its own, and its values."""
    model, tokens = Model(), torch.arange(12)
    model.embed = nn.Sequential(model.embed, nn.Linear(32, 32).bfloat16(), nn.SiLU(), nn.Dropout())
    model.embed[2].forward = functools.partial(F.gelu, approximate="tanh")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the dropout
        handle = fxprecision.apply(model, (tokens,), policy="bitwise")
    for site in handle.report.sites:
        site.source = None  # it names the writer's folders
    torch.save((model.eval(), model(tokens)), folder / "bitwise.pt")


if __name__ == "__main__":
    from tests.released import model  # so that the pickle names the module, not `__main__`

    model.write()
