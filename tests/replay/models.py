"""Models that tell which experts really ran, by other means than a recording."""

import contextlib

import pytest
import torch
from torch import nn

import fxprecision

EXPERTS, HIDDEN = 8, 32


class Sparse(nn.Module):
    """One router and its experts. `ran` gains the ids of each call, as its rows lie."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts, self.top_k, self.ran = nn.Parameter(torch.randn(EXPERTS, HIDDEN)), 2, []

    def forward(self, x):
        weights, ids = self.gate(x).softmax(-1).topk(self.top_k)
        if not torch.compiler.is_compiling():
            self.ran.append(ids)
        return x + (weights[..., None] * self.experts[ids]).sum(-2) * x.tanh()


def bound(*layers):
    """Return a bound stack of layers, and an input of 2 sequences of 6 tokens."""
    model, x = nn.Sequential(*layers), torch.randn(2, 6, HIDDEN)
    fxprecision.apply(model, (x,))
    return model, x


def random_ids(*shape, experts=EXPERTS):
    return torch.rand(*shape, experts).argsort(-1)[..., :2]


def language_model(kind="qwen3_moe", bound=True, **sizes):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    experts = "num_experts" if kind == "qwen3_moe" else "n_routed_experts"
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=64, intermediate_size=64, moe_intermediate_size=24, head_dim=16,
        num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=2,
        initializer_range=0.2, pad_token_id=0, eos_token_id=None,
        **{experts: EXPERTS, "num_hidden_layers": 2, "vocab_size": 128} | sizes,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if bound:
        fxprecision.apply(model)
    return model


@contextlib.contextmanager
def experts_that_ran(model):
    """Yield a list that gains the ids handed to each of a transformers model's expert layers."""
    ran = []
    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if path.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, a: ran.append(a[1])))
        yield ran


def by_token(ran, batch):
    """Return the ids of one pass as [batch, tokens, routers, top_k]."""
    return torch.stack(ran, 1).unflatten(0, (batch, -1))
