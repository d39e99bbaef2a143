"""A bound model whose `forward`, weights or source file are changed afterwards."""

import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch
from torch import nn

import fxprecision
from tests.support.helpers import BF16, BOUND, FP32, TinyMoE, error, exact, tokens


def bound():
    model, ids = TinyMoE(layers=1), tokens()
    return model, ids, fxprecision.apply(model, (ids,))


def halved(self, ids):
    return self.hidden(ids) @ self.lm_head.weight.t() / 2


PATCHES = {
    "on the class": lambda m: setattr(type(m), "forward", halved),
    "a partial method": lambda m: setattr(type(m), "forward", functools.partialmethod(halved)),
    "a bound method": lambda m: setattr(m, "forward", types.MethodType(halved, m)),
    "a partial": lambda m: setattr(m, "forward", functools.partial(halved, m)),
}


@pytest.mark.parametrize("how", PATCHES)
def test_a_new_forward_runs_under_the_policy_and_outlives_it(how):
    model, ids, handle = bound()
    earlier, want = bound()[0], model(ids) / 2
    PATCHES[how](model)
    for run in (model, copy.deepcopy(model), torch.compile(model, backend="eager")):
        assert error(run(ids), want) < BOUND
    for other in (earlier, bound()[0]):
        assert error(other(ids), exact(other.hidden(ids), other.lm_head.weight)) < BOUND
    handle.remove()
    assert torch.equal(model(ids), halved(model, ids))
    assert model(ids).dtype == BF16
    fxprecision.apply(model, (ids,))
    assert error(model(ids), want) < BOUND


def test_a_patch_may_call_the_forward_that_it_replaced_and_be_undone():
    model, ids, _ = bound()
    want, on_the_class, on_the_module = model(ids), type(model).forward, model.forward
    with mock.patch.object(type(model), "forward", lambda self, x: on_the_class(self, x) * 2):
        assert torch.equal(model(ids), want * 2)
    with mock.patch.object(model, "forward", lambda x: on_the_module(x) * 4):
        assert torch.equal(model(ids), want * 4)
    with mock.patch.object(TinyMoE, "forward", halved):
        assert torch.equal(model(ids), want / 2)
    assert torch.equal(model(ids), want)


def test_a_model_whose_offloading_hooks_come_off_stays_bound():
    accelerate = pytest.importorskip("accelerate")
    model, ids = TinyMoE(layers=1), tokens()
    accelerate.hooks.add_hook_to_module(model.lm_head, accelerate.hooks.ModelHook())
    fxprecision.apply(model, (ids,))
    accelerate.hooks.remove_hook_from_module(model.lm_head)
    assert model.lm_head(model.hidden(ids)).dtype == FP32


@pytest.mark.parametrize("change", ["weight_norm", "spectral_norm"])
def test_a_weight_that_is_parametrized_warns_until_the_model_is_bound_again(change):
    model, ids, _ = bound()
    getattr(nn.utils.parametrizations, change)(model.lm_head.float()).bfloat16()
    with pytest.warns(fxprecision.PrecisionWarning, match=r"lm_head\.weight.*parametrized"):
        assert model(ids).dtype == BF16
    nn.utils.parametrize.remove_parametrizations(model.lm_head, "weight")
    assert model(ids).dtype == FP32


def test_a_resized_vocabulary_stays_exact():
    pytest.importorskip("transformers", minversion="5.27")
    from tests.support import zoo

    model, inputs = zoo.build("llama", num_hidden_layers=1, tie_word_embeddings=False)
    kind, handle = type(model), fxprecision.apply(model)
    model.resize_token_embeddings(model.config.vocab_size + 20, mean_resizing=False)
    want = exact(model.model(**inputs).last_hidden_state, model.lm_head.weight)
    assert error(model(**inputs).logits, want) < BOUND
    handle.remove()
    assert type(model) is kind


SOURCE = """
def forward(self, x):
    logits = self.gate(x)
    weights, self.used = logits.float().softmax(-1).topk(self.top_k)
    return weights.to(logits.dtype) * self.used, torch.zeros(1, dtype=logits.dtype)
"""


class Edited(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.top_k = nn.Linear(128, 16, dtype=BF16), 2


def written(monkeypatch, source, file):
    names = {"torch": torch}
    exec(compile(source, file, "exec"), names)
    monkeypatch.setattr(Edited, "forward", names["forward"], raising=False)


@pytest.mark.parametrize("traced", [False, True])
def test_a_pickle_works_after_its_source_file_is_edited_and_renamed(monkeypatch, traced):
    written(monkeypatch, SOURCE, "model.py")
    model, x = Edited(), torch.randn(2, 5, 128).bfloat16()
    fxprecision.apply(model, (x,))
    stored = pickle.dumps(model)
    written(monkeypatch, "# a comment\n" + SOURCE.replace(")\n", ")\n\n"), "renamed.py")
    model = pickle.loads(stored)
    with fxprecision.record_routing(model) as routing:
        got = (torch.compile(model, backend="eager", fullgraph=True) if traced else model)(x)
    assert [t.dtype for t in got] == [BF16, BF16]
    assert torch.equal(routing.ids[:, :, 0], model.used)
    assert torch.equal(model.used, exact(x, model.gate.weight, model.gate.bias).topk(2).indices)


def test_recording_with_another_top_k_is_an_error(monkeypatch):
    written(monkeypatch, SOURCE, "model.py")
    model, x = Edited(), torch.randn(2, 5, 128).bfloat16()
    fxprecision.apply(model, (x,))
    model.top_k = 4
    with pytest.raises(ValueError, match="4 of 16 experts"), fxprecision.record_routing(model):
        model(x)
