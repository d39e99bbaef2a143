"""A user's cache, and a model's own methods on `torch.compile`'s wrapper."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxprecision
from tests.support.helpers import BF16, BOUND, FP32, TinyMoE, error, exact, tokens


@dataclasses.dataclass(slots=True)
class Slots:
    keys: list = dataclasses.field(default_factory=list)
    count: int = 0


class WithAHistory:
    def __init__(self):
        self.keys, self.count, self.lock = [nn.Parameter(torch.ones(2)) * 2], 0, threading.Lock()


class AsAModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = []
        self.register_buffer("count", torch.tensor(0))


class Caching(TinyMoE):
    def forward(self, ids, cache):
        cache.keys.append(self.embed(ids))
        cache.count += 1
        return super().forward(ids)


@pytest.mark.parametrize("kind", [Slots, WithAHistory, AsAModule])
def test_no_example_run_fills_a_users_cache(kind):
    model, cache = Caching(), kind()
    before = len(cache.keys)
    fxprecision.apply(model, (tokens(), cache))
    fxprecision.verify(model, (tokens(),), {"cache": cache})
    assert (len(cache.keys), int(cache.count)) == (before, 0)


class Sampling(TinyMoE):
    def sample(self, ids):
        return [self(ids), self(ids[:1])]

    def generate(self, ids):
        return self.lm_head(self.hidden(ids))


def test_a_method_of_the_compiled_model_runs_under_its_policy():
    model, ids = Sampling(layers=0), tokens()
    wrapper = torch.compile(model, backend="fxprecision")
    for _ in range(2):
        logits = wrapper.sample(ids)
        assert error(logits[0], exact(model.embed(ids), model.lm_head.weight)) < BOUND
        assert (logits[1].dtype, model(ids).dtype, type(model)) == (FP32, BF16, Sampling)
    native = torch.compile(model, backend="fxprecision", options={"policy": "native-lm-head"})
    assert torch.equal(native.sample(ids)[0], logits[0].bfloat16().float())
    assert torch.compile(model, backend="eager").sample(ids)[0].dtype == BF16
    with pytest.warns(fxprecision.PrecisionWarning, match=r"generate\(\) has run outside"):
        wrapper.generate(ids)


@pytest.mark.parametrize("product", ["matmul", "einsum", "sum"])
def test_a_projection_that_is_shaped_like_the_embedding_is_no_head(product):
    class Attending(TinyMoE):
        def hidden(self, ids):
            x = self.embed(ids)
            q = self.q(x)
            scores = {
                "matmul": lambda: q @ x.mT,
                "einsum": lambda: torch.einsum("bqd,bkd->bqk", q, x),
                "sum": lambda: (q[:, :, None] * x[:, None]).sum(-1),
            }[product]()
            return scores.softmax(-1) @ x

    model = Attending(layers=0, hidden=96)
    model.q = nn.Linear(96, 96, dtype=BF16)
    sites = fxprecision.apply(model, (tokens(),)).report.sites
    assert [site.weight for site in sites] == ["lm_head.weight"]


def test_calls_that_overlap_in_two_threads_both_keep_the_policy():
    class Waiting(TinyMoE):
        def sample(self, ids, begun, go_on):
            self(ids)
            begun.set()
            assert go_on.wait(60)
            return self(ids)

    wrapper = torch.compile(Waiting(layers=0), backend="fxprecision")
    first, second, ended = (threading.Event() for _ in range(3))
    with ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(lambda: wrapper.sample(tokens(), first, second))
        assert first.wait(60)
        later = pool.submit(lambda: wrapper.sample(tokens(), second, ended))
        assert earlier.result().dtype == FP32
        ended.set()
        assert later.result().dtype == FP32
