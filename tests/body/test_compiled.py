"""Compiled code gives eager code's bits, bound or under the backend."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxprecision
from fxprecision.errors import CoverageError, PolicyError, PrecisionWarning
from tests.body.test_binding import Layer, body, rows, stack
from tests.support.body_graphs import checked_backend
from tests.support.helpers import BF16, Block, compiled, error, python, slow

pytestmark = pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")


class Decoder(nn.Module):
    """One of everything, with chains of bf16 roundings that Inductor would drop."""

    def __init__(self, checkpointed=False, breaks=False):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(96, 32), nn.Linear(32, 96), nn.LayerNorm(32)
        self.moe, self.lm_head = Block(32, 8), nn.Linear(32, 96, bias=False)
        self.checkpointed, self.breaks, self.eps = checkpointed, breaks, 1e-6
        self.to(BF16)

    def attend(self, x):
        wide = x.float()
        x = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)
        q, k, v = self.qkv(x * 1.1 + 0.1).chunk(3, -1)
        shares = (q @ k.mT / x.shape[1]).softmax(-1)
        if self.breaks:
            torch._dynamo.graph_break()
        mixed = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], is_causal=True)
        mixed = mixed[:, 0] * 0.3
        mixed += shares @ v
        return mixed

    def forward(self, ids):
        x = self.embed(ids)
        x = x + (
            checkpoint(self.attend, x, use_reentrant=False) if self.checkpointed else self.attend(x)
        )
        return torch.tanh(self.lm_head(self.moe(self.norm(x))) / 3) * 3


def results(function, model, ids):
    logits = function(ids)
    grads = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
    return logits, torch.cat([grad.flatten() for grad in grads])


def assert_agrees(model, compile_, bound, lengths=(20,)):
    inputs = [torch.randint(96, (2, length)) for length in lengths]
    handle = fxprecision.apply(model, (inputs[0],), policy="bitwise")
    wanted = [results(model, model, ids) for ids in inputs]
    if not bound:
        handle.remove()
    function = compile_(model)
    for ids, want in zip(inputs, wanted, strict=True):
        got = results(function, model, ids)
        assert torch.equal(got[0], want[0])
        assert error(got[1], want[1]) < 2e-2
    return function


@pytest.mark.parametrize("backend", ["eager", "inductor", slow("fxprecision")])
def test_a_bound_model_under_any_backend(backend):
    assert_agrees(Decoder(), lambda m: torch.compile(m, backend=backend, fullgraph=True), True)


@pytest.mark.parametrize("option", ["checkpointed", "breaks"])
def test_a_bound_model_with_a_checkpoint_or_a_graph_break(option, aten_graphs):
    assert_agrees(Decoder(**{option: True}), compiled, True)


@torch.compiler.allow_in_graph
def kept_whole(x):
    rows = x.flatten(0, -2)
    return (rows @ rows.T / 99).softmax(-1) @ rows


def grouped(x):
    x, ends = x[:, :296].to(BF16), torch.tensor([1, len(x)], dtype=torch.int32)
    return torch._grouped_mm(x, x[:8].T.repeat(2, 1, 1), ends)


@pytest.mark.parametrize(
    "function",
    [grouped, F.sigmoid, F.hardswish, lambda x: torch.square_(x * 3), kept_whole],
    ids=["grouped GEMM", "sigmoid", "hardswish", "in place", "allow_in_graph"],
)
def test_calls_that_dynamo_would_hide_from_a_bound_model(function):
    model, x = stack(Layer(lambda self, x: function(x))), rows()
    fxprecision.apply(model, (x,), policy=body())
    with torch.no_grad(), checked_backend("aot_eager") as backend:
        assert torch.equal(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))


def test_the_backend_alone_with_dynamic_shapes_and_its_dump(tmp_path, aten_graphs):
    model = Decoder(checkpointed=True)
    options = {"dynamic": True, "policy": "bitwise", "dump": tmp_path}
    options["emulate_precision_casts"] = False  # so every op that rounds must be opaque
    function = assert_agrees(model, lambda m: compiled(m, **options), False, (20, 9))
    assert len(aten_graphs) == 2  # one forward and one backward graph serve both lengths
    folder = max(tmp_path.iterdir())
    assert "+    softmax" in (dumped := next(folder.glob("*_lower_body.diff")).read_text())
    assert "call('matmul', 'auto', True, " in dumped
    assert "Body: invariant ops" in (folder / "report.txt").read_text()
    arithmetic = {"mm", "addmm", "bmm", "mul", "add", "mean", "_softmax", "native_layer_norm"}
    on_floats = [n for n in aten_graphs[0].nodes if torch.is_tensor(n.meta.get("val"))]
    assert (
        not {str(n.target).split(".")[1] for n in on_floats if "aten." in str(n.target)}
        & arithmetic
    )
    assert fxprecision.verify(function, (torch.randint(96, (2, 20)),)).body.calls["attention"] == 1


def test_the_backend_on_the_triton_kernels(aten_graphs, triton_device, monkeypatch):
    monkeypatch.setattr("fxprecision.kernels.gpu.selfcheck.check", lambda *_: None)
    model, ids = Decoder().to(triton_device), torch.randint(96, (2, 6), device=triton_device)
    function = compiled(model, policy="bitwise", kernel="triton")
    with torch.no_grad():
        assert torch.equal(function(ids)[1:], function(ids[1:]))
        assert error(function(ids), model(ids)) < 2e-2
        assert fxprecision.verify(function, (ids,)).body.kernel == "Triton"


def test_the_backend_names_unsafe_ops_and_graph_breaks(aten_graphs):
    model, x = stack(Layer(), Layer(lambda self, x: x.cumsum(0))), rows()
    function = compiled(model, policy=body())
    with pytest.warns(PrecisionWarning, match="1 is not invariant at aten::cumsum"):
        function(x)
    with pytest.raises(CoverageError, match="aten::cumsum"), fxprecision.watch(model):
        function(x)
    with pytest.warns(PrecisionWarning, match="at a graph break"):
        compiled(Decoder(breaks=True), policy="bitwise")(torch.randint(96, (2, 6)))


def test_the_backend_knows_of_a_frame_that_dynamo_skips(aten_graphs):
    def work(self, x):
        for _ in range(2):  # a break in a loop leaves the whole frame to eager code
            torch._dynamo.graph_break()
            x = self.inner(x).softmax(-1)
        return x

    model = Layer(work)
    model.inner = Layer()
    with pytest.warns(PrecisionWarning, match="at a graph break") as caught:
        compiled(model, policy=body())(rows())
    assert len(caught) == 1


def test_watch_knows_of_an_unsafe_op_in_a_bound_models_graph():
    model, x = stack(Layer(), Layer(lambda self, x: x.cumsum(0))), rows()
    with pytest.warns(PrecisionWarning, match="aten::cumsum"):
        fxprecision.apply(model, (x,), policy=body())
    function = torch.compile(model, backend="aot_eager")
    function(x)
    with pytest.raises(CoverageError, match=r"1 is not .* aten::cumsum"), fxprecision.watch(model):
        function(x)


def test_patterns_under_the_backend(aten_graphs):
    model, x = stack(Layer(), Layer()), rows()
    with fxprecision.apply(model, (x,), policy=body(ignore=["0"])):
        want = model(x)
    assert torch.equal(compiled(model, policy=body(ignore=["0"]))(x), want)
    for layer in model:
        layer.compile(backend="fxprecision", options={"policy": body(ignore=["0"])})
    with pytest.raises(Exception, match="one compiled graph may serve both") as raised:
        model(x)
    assert isinstance(raised.value.inner_exception, PolicyError)


def test_layers_of_a_bound_model_share_one_graph(aten_graphs):
    model, x = stack(Layer(), Layer(), Layer()), rows().requires_grad_()
    fxprecision.apply(model, (x,), policy=body())
    want = model(x)
    for layer in model:
        layer.compile(backend="fxprecision")
    with torch.no_grad():
        assert torch.equal(model(x.detach()), want)
    assert len(aten_graphs) == 1


_LOADED = """
import sys, torch, fxprecision
ids, want = torch.load(sys.argv[2])
assert torch.equal(torch.export.load(sys.argv[1]).module()(ids), want)
"""


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_bound_models_bits_and_gradients(strict, tmp_path):
    model, (ids, other) = Decoder().float(), (torch.randint(96, (2, n)) for n in (20, 9))
    fxprecision.apply(model, (ids,), policy="bitwise")
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (ids,), dynamic_shapes=shapes, strict=strict)
    got, want = results(program.module(), model, other), results(model, model, other)
    assert torch.equal(got[0], want[0])
    assert error(got[1], want[1]) < 1e-6
    if not strict:
        torch.export.save(program, tmp_path / "model.pt2")
        torch.save((other, want[0].detach()), tmp_path / "values.pt")
        python("-c", _LOADED, tmp_path / "model.pt2", tmp_path / "values.pt")
    given = ids if torch.__version__ < "2.12" else other  # there, decomposing fixes the length
    with torch.no_grad():
        assert torch.equal(program.run_decompositions().module()(given), model(given))
