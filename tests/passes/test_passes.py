"""What each pass leaves in the graph."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode

import fxprecision
from fxprecision.errors import PrecisionWarning
from fxprecision.ir import dtypes
from tests.support.helpers import (
    BF16,
    BOUND,
    FP32,
    Block,
    Site,
    TinyMoE,
    error,
    exact,
    head,
    randn,
    rewritten,
    router,
    tokens,
)  # fmt: skip

LINEAR, ROUTE = "fxprecision::linear", "fxprecision::route"
FLOATS = st.sampled_from(dtypes.FLOATS)


def through(values, chain):
    for dtype in chain:
        values = values.to(dtype)
    return values


@settings(max_examples=300)
@given(FLOATS, st.lists(FLOATS, max_size=6))
def test_folding_any_chain_of_casts_keeps_every_bit(source, chain):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    halves = torch.cat([patterns.view(dtype).double() for dtype in dtypes.HALVES])
    values = torch.cat([halves * factor for factor in (1, 1 + 2**-8 + 2**-30, 1 + 2**-11 + 2**-20)])
    values, folded = values.to(source), dtypes.roundings(source, chain)
    got, want = through(values, folded).double(), through(values, chain).double()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())
    assert dtypes.roundings(source, folded) == folded


@settings(max_examples=15)
@given(st.sampled_from(dtypes.FLOATS[1:]), st.lists(FLOATS, max_size=4))
def test_a_chain_on_an_operand_folds_into_the_op_with_the_same_bits(source, chain):
    model = head(torch.eye(32), lambda m, x: m.lm_head(through(x, chain).float()))
    x = randn(4, 32, dtype=source)
    out, calls, _ = rewritten(model, x)
    assert calls[-1] == LINEAR
    assert (len(calls) > 1) == bool(dtypes.roundings(source, [*chain, FP32]))
    assert torch.equal(out, through(x, chain).float())


SPELLINGS = {
    "to": lambda x, w: F.linear(x.to(FP32), w.to(dtype=FP32)),
    "type": lambda x, w: F.linear(x.type(FP32), w.type("torch.FloatTensor")),
    "type_as": lambda x, w: F.linear(x.float(), w.type_as(x.float())),
    "operator": lambda x, w: x.float() @ w.float().T,
    "matmul": lambda x, w: torch.matmul(x, w.transpose(0, 1)).float(),
    "mm": lambda x, w: x.mm(w.t().float().contiguous().bfloat16()),
    "addmm": lambda x, w: torch.addmm(w[:, 0] * 0, x, w.permute(1, 0)),
    "einsum": lambda x, w: torch.einsum("vh,...h->...v", w, x),
    "view": lambda x, w: F.linear(x.float().view(1, -1, 32), w.float())[0],
}


@pytest.mark.parametrize("form", SPELLINGS)
def test_every_form_becomes_one_op_with_no_cast_left(form):
    model = head(randn(40, 32), lambda m, x: SPELLINGS[form](x, m.lm_head.weight))
    x = randn(5, 32)
    out, calls, _ = rewritten(model, x)
    assert error(out, exact(x, model.lm_head.weight)) < BOUND
    assert calls.count(LINEAR) == 1
    assert not {"to", "float", "type", "type_as", "bfloat16", "clone"} & set(calls)
    fxprecision.apply(model, (x,))
    assert error(model(x), out) < BOUND


@pytest.mark.parametrize("dynamic", [False, True])
def test_epilogue_steps_fuse_in_the_graphs_order(dynamic):
    def forward(module, x):
        logits = module.lm_head(x).float() * module.factor + module.shift
        logits /= 3
        return (torch.tanh(logits.view(-1, 40)) * 3).sigmoid().to(x.dtype)

    model, x = head(randn(40, 32), forward, shift=randn(40)), randn(2, 3, 32)
    model.factor = 0.3
    out, calls, report = rewritten(model, x, dynamic=dynamic)
    assert [name for name in calls if name != "item"] == [LINEAR, "view"]
    assert report.sites[0].fused == ["mul(0.3)", "bias", "div(3.0)", "tanh", "mul(3.0)", "sigmoid"]
    logits = (exact(x, model.lm_head.weight) * 0.3 + model.shift) / 3
    assert error(out, (3 * logits.tanh()).sigmoid().view(-1, 40)) < BOUND


def test_a_value_with_two_readers_is_not_fused_away_and_a_removed_cast_still_copies():
    def forward(module, x):
        logits = module.lm_head(x)
        copy = logits.float()
        copy[:, 0] = -1.0
        return logits, copy.mul_(2)

    model, x = head(randn(40, 32), forward), randn(3, 32)
    (logits, copy), _, _ = rewritten(model, x)
    assert error(logits, exact(x, model.lm_head.weight)) < BOUND
    assert torch.equal(copy[:, 1:], 2 * logits[:, 1:])
    assert copy[:, 0].tolist() == [-2] * 3


def test_an_input_that_changes_after_its_cast_is_read_as_it_was():
    def forward(module, x):
        x = x + 0
        wide = x.float()
        x.zero_()
        return F.linear(wide, module.lm_head.weight.float()), x

    model, x = head(randn(40, 32), forward), randn(3, 32)
    assert error(rewritten(model, x)[0][0], exact(x, model.lm_head.weight)) < BOUND


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_whole_router_is_one_op_that_writes_logits_only_if_read(op_calls, returns_logits):
    def forward(module, x):
        logits = module.gate(x).view(-1, 16)
        top, ids = logits.softmax(-1, dtype=FP32).topk(3)
        return top / top.sum(-1, keepdim=True).clamp(min=1e-9), ids, *[logits] * returns_logits

    model, x = router(randn(16, 32), forward), randn(2, 3, 32)
    (weights, ids, *_), calls, _ = rewritten(model, x)
    assert [name for name in calls if name not in ("view", "reshape")] == [ROUTE]
    assert bool(op_calls[0].result[2].numel()) == returns_logits
    top = exact(x, model.gate.weight).view(-1, 16).topk(3)
    assert torch.equal(ids, top.indices)
    assert error(weights, top.values.softmax(-1)) < BOUND


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda t: t.exp(), "exp is no routing step"),
        (lambda t: t.__setitem__((..., 0), -99.0) or t, "writes"),
    ],
)
def test_a_region_that_cannot_be_generated_keeps_its_gemm_and_says_why(step, reason):
    model = router(randn(16, 32, scale=0.2), lambda m, x: step(m.gate(x)).topk(3).indices)
    x = randn(9, 32)
    ids, calls, report = rewritten(model, x)
    assert {LINEAR, "topk"} <= set(calls)
    assert reason in report.sites[0].notes[0]
    assert torch.equal(ids, step(exact(x, model.gate.weight)).topk(3).indices)


def roles(model, *inputs):
    return {site.weight: site.role for site in rewritten(model, *inputs)[2].sites}


def test_only_the_router_of_a_block_is_a_site():
    block = Block(32, 8)
    block.value_head = nn.Linear(32, 1)
    block.register_forward_hook(lambda module, _, out: module.value_head(out))
    assert roles(nn.Sequential(block).to(BF16), randn(4, 32)) == {"0.gate.weight": "router"}


def test_a_tied_head_has_its_own_name_and_argmax_makes_it_no_router():
    model = TinyMoE(layers=1, tied=True)
    model.register_forward_hook(lambda module, _, out: out.argmax(-1))
    found = roles(nn.Sequential(model), tokens())
    assert found == {"0.layers.0.gate.weight": "router", "0.lm_head.weight": "lm_head"}


def test_a_classifier_and_a_vocabulary_wide_mlp_are_no_sites():
    model = nn.Sequential(nn.Embedding(96, 32), nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 5))
    model.register_forward_hook(lambda module, _, out: out.argmax(-1))
    _, _, report = rewritten(model.to(BF16), tokens())
    assert report.sites == []
    assert "3.weight: left alone" in report.notes[0]


@pytest.mark.parametrize("role", ["router", "lm_head", None])
def test_annotate(role):
    def forward(module, x):
        with fxprecision.annotate(role):
            return next(module.children())(x)

    model, x = Site("plain" if role else "lm_head", randn(40, 32), forward), randn(3, 32)
    out, _, report = rewritten(model, x)
    assert [site.role for site in report.sites] == [role] * bool(role)
    assert [site.role for site in fxprecision.explain(model, (x,)).sites] == [role] * bool(role)
    assert out.dtype == (FP32 if role else BF16)


@pytest.mark.parametrize("op", ["linear", "packed"])
def test_a_quantised_head_is_skipped_and_untouched(op):
    def forward(module, x):
        weight = module.lm_head.weight
        if op == "packed":
            return torch.ops.aten._weight_int8pack_mm(x, weight, module.scales)
        return F.linear(x, weight.to(x.dtype)) * module.scales

    model = head(randn(2, 128), forward, scales=torch.tensor([0.01, 0.1], dtype=BF16))
    stored = F.pad(torch.tensor([[100], [50]], dtype=torch.int8), (0, 127))
    model.lm_head.weight = nn.Parameter(stored, requires_grad=False)
    with pytest.warns(PrecisionWarning, match="quantised"):
        out, calls, report = rewritten(model, torch.eye(1, 128, dtype=BF16))
    assert (report.sites[0].status, out.dtype, out.tolist()) == ("skipped", BF16, [[1, 5]])
    assert LINEAR not in calls


def test_fake_cuda_tensors_lower_to_triton_with_no_weight_upcast(tmp_path, aten_graphs):
    if not torch.backends.cuda.is_built():
        pytest.skip("this torch cannot make fake CUDA tensors")
    from fxprecision import backend

    def forward(module, x):
        plain = torch.mm(x, module.lm_head.weight.t(), out_dtype=FP32)
        return plain, F.linear(x.float(), module.lm_head.weight.float()) / 6

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        weight, x = (torch.empty(n, 1024, dtype=BF16, device="cuda") for n in (49152, 4))
        model = head(weight, forward)
        out = torch.compile(model, backend=backend.backend, options={"dump": tmp_path})(x)
    assert {(t.device.type, t.dtype) for t in out} == {("cuda", FP32)}
    targets = [str(node.target) for node in aten_graphs[0].nodes if node.op == "call_function"]
    assert [t for t in targets if t != "aten.t.default"] == ["fxprecision.linear.inference"] * 2
    report = next(tmp_path.glob("*/report.txt")).read_text()
    assert "Triton" in report
    assert "cuBLAS" in report
