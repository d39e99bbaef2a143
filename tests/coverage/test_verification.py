"""No router or head stays in bf16 without `verify` or a warning saying so."""

import threading
import warnings

import pytest
import torch
from torch import nn

import fxprecision
from tests.support.helpers import FP32, head, randn


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.gate, self.next = nn.Linear(128, 16), nn.Linear(128, 128)
        self.table, self.lm_head = nn.Embedding(320, 128), nn.Linear(128, 320)
        self.function = forward
        self.bfloat16()

    def forward(self, x):
        return self.function(self, x)


def chosen(logits, dim=-1):
    return logits.softmax(-1).topk(2, dim).values


FORMS = {
    "weight first": lambda m, x: chosen((m.gate.weight @ x.T).T),
    "einsum": lambda m, x: chosen(torch.einsum("td,ed->et", x, m.gate.weight).t()),
    "bmm": lambda m, x: chosen(torch.bmm(x[None], m.gate.weight.T[None])[0]),
    "tensordot": lambda m, x: chosen(torch.tensordot(x, m.gate.weight, dims=([1], [1]))),
    "head fed back": lambda m, x: ((z := m.lm_head(x)), m.next(z.softmax(-1) @ m.table.weight)),
}


@pytest.mark.parametrize("form", FORMS)
def test_verify_names_a_site_that_is_under_no_policy(form):
    name = "lm_head" if form.startswith("head") else "gate"
    with pytest.raises(fxprecision.CoverageError, match=rf"{name}\.weight"):
        fxprecision.verify(Model(FORMS[form]), (randn(8, 128),))


ROUTERS = {
    "temperature for each token": lambda m, x: chosen(m.gate(x) / (1 + x[:, :1].abs())),
    "less its maximum": lambda m, x: chosen((z := m.gate(x)) - z.max(-1, keepdim=True).values),
    "beside a shared gate": lambda m, x: chosen(m.gate(x).split([15, 1], -1)[0]),
    "experts choose": lambda m, x: chosen(m.gate(x), dim=0),
}


@pytest.mark.parametrize("form", ROUTERS)
def test_a_less_usual_router_is_bound_and_verified(form):
    model, x = Model(lambda m, x: m.lm_head(x * ROUTERS[form](m, x).sum())), randn(8, 128)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxprecision.PrecisionWarning)
        fxprecision.apply(model, (x,))
    sites = fxprecision.verify(model, (x,)).sites
    assert [(s.role, s.status) for s in sites] == [("router", "applied"), ("lm_head", "applied")]


def test_other_threads_keep_the_policy_while_verify_runs():
    seen, probing = [], []

    def forward(m, x):
        if probing and threading.current_thread() is probing[0]:
            other = threading.Thread(target=lambda: seen.append(m(x).dtype))
            other.start()
            other.join()
        return m.lm_head(x)

    model, x = head(randn(320, 128), forward), randn(2, 128)
    fxprecision.apply(model, (x,))
    probing.append(threading.current_thread())
    fxprecision.verify(model, (x,))
    assert seen == [FP32, FP32]  # during its watched run, and during its recorded one


@pytest.mark.usefixtures("aten_graphs")
def test_the_backend_warns_of_checkpointed_layers_that_reach_no_graph():
    pytest.importorskip("transformers", minversion="5.27")
    from tests.support import zoo

    model, inputs = zoo.build("qwen3_moe", num_hidden_layers=1)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    model.compile(backend="fxprecision")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = model(inputs["input_ids"], use_cache=False, output_router_logits=True)
    told = any("gate.weight reached no compiled graph" in str(each.message) for each in caught)
    assert told != (out.router_logits[0].dtype == FP32)  # by what this Dynamo can trace
