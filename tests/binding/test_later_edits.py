"""A bound model that is changed, run another way, or dropped."""

import functools
import gc
import weakref

import pytest
import torch

import fxprecision
from fxprecision.binding.runtime import gemm_only
from fxprecision.errors import CoverageError, PrecisionWarning
from fxprecision.report.bound import sites_in
from tests.support.helpers import BF16, BOUND, FP32, TinyMoE, error, exact, randn, tokens


def bound():
    model, ids = TinyMoE(layers=1), tokens()
    fxprecision.apply(model, (ids,))
    return model, ids


def test_a_dropped_model_is_freed_without_the_collector():
    model, ids = bound()
    model(ids, ids).backward()
    gc.collect()
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_head_that_is_replaced_by_a_quantised_one_warns():
    model, ids = bound()
    model.float().lm_head = torch.ao.nn.quantized.dynamic.Linear(32, 96)
    with pytest.warns(PrecisionWarning, match="lm_head"):
        assert model(ids).isfinite().all()


@torch.no_grad()
def test_offloading_keeps_the_policy():
    accelerate = pytest.importorskip("accelerate")
    model, ids = bound()
    want = model(ids)
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    assert torch.equal(model(ids), want)
    assert len(fxprecision.verify(model, (ids,)).sites) == 2


def test_watch_names_a_matmul_outside_the_model_and_changes_nothing():
    model, ids = bound()
    want = model(ids)
    finding = r"(?s)lm_head\.weight.*test_later_edits\.py"
    with pytest.raises(CoverageError, match=finding), fxprecision.watch(model):
        got, own = model(ids), model.hidden(ids) @ model.lm_head.weight[:40].T
    assert torch.equal(got, want)
    assert (got.dtype, own.dtype) == (FP32, BF16)
    with fxprecision.watch(model):
        model.hidden(ids).double() @ model.lm_head.weight.double().T


def test_the_backend_alone_warns_of_an_eager_prefill(aten_graphs):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    from tests.support import zoo

    model, inputs = zoo.build("llama", num_hidden_layers=1)
    config = transformers.CompileConfig(backend="fxprecision", mode=None)
    config._compile_all_devices = True
    with pytest.warns(PrecisionWarning, match="apply"):
        model.generate(
            **inputs, max_new_tokens=2, cache_implementation="static", compile_config=config
        )


class Router(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight, self.dtype = torch.nn.Parameter(randn(16, 128)), dtype

    def forward(self, x):
        logits = torch.nn.functional.linear(x, self.weight).to(self.dtype)
        top, ids = logits.topk(2)
        return logits, top.softmax(-1).type_as(x), ids


class Block(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.router, self.experts = Router(dtype), torch.nn.Parameter(randn(16, 128))

    def forward(self, x, other=False):
        logits, mix, ids = self.router(x)
        return logits.softmax(-1) @ self.experts if other else self.experts[ids] * mix[..., None]


class ReadingBlock(Block):
    def forward(self, x, other=False):
        return x @ self.router.weight.T if other else super().forward(x)


def test_a_routers_parent_is_wrapped_only_if_another_branch_could_need_it():
    x, blocks = randn(4, 128), (Block(FP32), Block(BF16), ReadingBlock(FP32))
    for block in blocks:
        fxprecision.apply(torch.nn.Sequential(block), (x,))
    assert [type(block) in (Block, ReadingBlock) for block in blocks] == [True, False, False]
    assert blocks[1](x, True).dtype == BF16
    assert error(blocks[2](x, True), exact(x, blocks[2].router.weight)) < BOUND


class Widening(Router):
    def forward(self, x):
        top, ids = torch.nn.functional.linear(x, self.weight).float().topk(2)
        return top, top.softmax(-1).to(self.dtype), ids


class Branching(Router):
    def forward(self, x, rounds=False):
        logits = torch.nn.functional.linear(x, self.weight).float()
        top, ids = (logits.bfloat16() if rounds else logits).topk(2)
        return top, top.softmax(-1).to(self.dtype), ids


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("kind", "more"), [(Widening, ()), (Branching, (True,))])
def test_a_router_that_widens_its_own_logits_is_exact_on_every_branch(kind, more, dtype):
    model, x = kind(BF16), randn(4, 128, scale=0.1)
    fxprecision.apply(model, (x,))
    _, mix, ids = model.to(dtype)(x.to(dtype), *more)
    want = exact(x.to(dtype), model.weight).topk(2)
    assert torch.equal(ids, want.indices)
    assert torch.equal(mix, want.values.softmax(-1).bfloat16())


def test_the_fast_path_ends_when_a_routers_forward_is_patched(monkeypatch):
    model, x, modes = Widening(BF16), randn(4, 128, scale=0.1), []
    fxprecision.apply(model, (x,))
    mode_for = gemm_only.mode_for
    monkeypatch.setattr(gemm_only, "mode_for", lambda *a: modes.append(mode_for(*a)) or modes[-1])
    want = model(x)
    monkeypatch.setattr(Widening, "forward", Branching.forward)
    assert all(map(torch.equal, model(x, True)[1:], want[1:]))
    assert [mode is None for mode in modes] == [False, True]


@torch.no_grad()
def test_the_fast_path_holds_where_dynamo_compiles_only_the_routers_own_frame():
    model, x, graphs = Widening(BF16), randn(4, 128, scale=0.1), []
    fxprecision.apply(model, (x,))
    inner = functools.partial(Widening.forward, model)
    with gemm_only.mode_for(sites_in(model)[0], model, inner, False):
        got = torch.compile(inner, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(x)
    assert "fxprecision.linear" in graphs[0].code
    assert all(map(torch.equal, got, model(x)))
