"""Reductions, norms, elementwise functions, top-k and sums by index."""

import pytest
import torch
import torch.nn.functional as F

from fxprecision.binding import body_mode
from fxprecision.body import safe_ops
from tests.body.test_matmuls import DTYPES, assert_no_worse
from tests.support.helpers import BF16, FP16, FP32, error, randn

REDUCTIONS = {
    "sum": lambda x: x.sum(-1),
    "sum of a middle axis": lambda x: x.view(len(x), 7, -1).sum(1),
    "sum of two axes apart": lambda x: x.view(len(x), 7, 3, -1).sum((1, 3), keepdim=True),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "logsumexp": lambda x: x.logsumexp(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "norm": lambda x: x.norm(dim=-1),
    "normalize": lambda x: F.normalize(x, p=1, dim=-1),
    "var": lambda x: x.var(-1),
    "std_mean": lambda x: torch.stack(torch.std_mean(x, -1, correction=0), 1),
    "softmax": lambda x: x.softmax(-1),
    "softmax of a middle axis": lambda x: x.view(len(x), 7, -1).softmax(1),
    "log_softmax of keys": lambda x: x.view(len(x), 7, 3, -1).log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], x.new_full(x.shape[1:], 2), x[0] * 0 + 1),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:], None, 1e-6),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(body, name, dtype):
    x, function = randn(3, 1113, dtype=dtype), REDUCTIONS[name]
    got = body(function, x)
    assert_no_worse(got, function, x)
    with torch.inference_mode():
        assert torch.equal(body(function, x[1:2]), got[1:2])


def test_sums_and_softmax_follow_neither_order_nor_masked_terms(body):
    x = randn(4, 300, dtype=FP32) * torch.logspace(-3, 3, 300)
    order = torch.randperm(345)
    spread = F.pad(x, (0, 45))[:, order]
    assert torch.equal(body(torch.sum, spread.T, 0), body(torch.sum, x, 1))
    masked = F.pad(x / 500, (0, 45), value=-torch.inf)[:, order]
    got = body(torch.softmax, masked, -1)[:, order.argsort()]
    assert torch.equal(got, F.pad(body(torch.softmax, x / 500, -1), (0, 45)))


def test_values_that_are_not_finite_or_very_small(body):
    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[1, inf], [inf, -inf], [nan, 1], [-inf, -inf], [0, 0], [1e-30, 3e-30]])
    for function in (torch.sum, torch.softmax, torch.logsumexp, torch.ops.aten._safe_softmax):
        torch.testing.assert_close(
            body(function, x, -1), function(x, -1), equal_nan=True, atol=0, rtol=1e-6
        )


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_gradients_of_norms_are_torchs(body, dtype):
    x, weight = (randn(*shape, dtype=dtype).requires_grad_() for shape in ((5, 64), (64,)))
    for norm in (F.layer_norm, F.rms_norm):
        outputs = body(norm, x, (64,), weight), norm(x, (64,), weight)
        got, want = (torch.autograd.grad(out, (x, weight), x.detach().cos()) for out in outputs)
        limit = 1e-2 if dtype == BF16 else 1e-6
        assert all(error(a, b) < limit for a, b in zip(got, want, strict=True))


ELEMENTWISE = {
    **{f.__name__: f for f in (F.silu, F.gelu, F.softplus, F.mish, F.logsigmoid, F.elu)},
    **{name: getattr(torch, name) for name in ("sigmoid", "rsqrt", "exp2", "sinh")},
    "gelu, tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu in place": lambda x: F.silu(x.clone(), inplace=True),
    "power": lambda x: x**1.7 + 3.3**x,
    "power in place": lambda x: x.clone().pow_(1.7).pow_(x / 4),
    "alpha": lambda x: torch.add(x, x * x, alpha=0.3),
    "complex": lambda x: (torch.complex(x.float(), x.float() / 3) * (0.3 + 0.7j)).real,
}


def assert_every_element_is_treated_alike(function, x):
    whole, tails = function(x), torch.cat([function(part) for part in x.split(7)])
    assert torch.equal(whole, tails)
    assert torch.equal(whole, function(torch.stack([x, x], 1)[:, 0]))
    return whole


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_elementwise_functions_round_alike_in_a_vector_and_its_tail(dtype):
    x = (torch.rand(700) * 3 + 0.01).to(dtype)
    for name, function in ELEMENTWISE.items():

        def ours(values, function=function):
            return body_mode.under("auto", function, (values,), {})

        got = assert_every_element_is_treated_alike(ours, x)
        if name != "complex":
            assert_no_worse(got, function, x)
    assert ours(x.view(7, 100).T).stride() == function(x.view(7, 100).T).stride()


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_safe_ops_are_safe_on_this_processor(dtype):
    x = (torch.rand(2000) * 3 + 0.01).to(dtype)
    others = {"_to_copy", "polar", "linspace", "nll_loss_forward", "nll_loss2d_forward"}
    for name in safe_ops.ROUNDS - others:
        rest = (0.3,) * (name in ("floor_divide", "remainder", "fmod"))
        op = getattr(torch.ops.aten, name)
        assert_every_element_is_treated_alike(lambda v, op=op, rest=rest: op(v, *rest), x)
    for function in (lambda v: v + 0.123, lambda v: v * 0.123, lambda v: 0.123 / v, torch.square):
        assert_every_element_is_treated_alike(function, x)
    assert_every_element_is_treated_alike(torch.rsqrt, x.float())


@pytest.mark.parametrize("grad", [False, True])
def test_the_lowest_index_wins_a_tie(body, grad):
    scores = torch.zeros(2, 300)
    scores[0, 250] = 1
    with torch.set_grad_enabled(grad):
        assert body(torch.topk, scores, 3)[1].tolist() == [[250, 0, 1], [0, 1, 2]]
        assert body(torch.topk, scores[:, :9], 2, sorted=False)[1].tolist() == [[0, 1]] * 2
        assert body(torch.argsort, scores, descending=True)[0, :3].tolist() == [250, 0, 1]


ADDING = {
    "index_add_": lambda into, index, terms: into.clone().index_add_(0, index, terms),
    "index_add": lambda into, index, terms: into.T.index_add(1, index, terms.T, alpha=2).T,
    "scatter_add": lambda into, index, v: into.scatter_add(0, index[:, None].expand_as(v), v),
    "index_put_": lambda into, index, terms: into.clone().index_put_((index,), terms, True),
}


@pytest.mark.parametrize("name", ADDING)
def test_experts_are_combined_alike_in_any_order(body, name):
    into, terms, index = randn(9, 40), randn(64, 40), torch.arange(64) % 8
    got, order = body(ADDING[name], into, index, terms), torch.randperm(64)
    assert_no_worse(got, ADDING[name], into, index, terms)
    assert torch.equal(body(ADDING[name], into, index[order], terms[order]), got)


@torch.no_grad()
def test_calls_that_only_look_like_the_common_ones():
    def ours(function, *args):
        return body_mode.under("auto", function, args, {})

    x, weight = randn(4, 32), randn(8, 32)
    written = x.clone()
    assert ours(torch.ops.aten.silu_, written) is written
    assert torch.equal(written, ours(F.silu, x))
    assert error(ours(F.linear, x.float(), weight.float().to_sparse()), x @ weight.T) < 1e-2
    assert ours(lambda v: v.sum(axis=1, dtype=FP32), x).dtype == FP32
    assert ours(torch.topk, x, 2).indices.shape == (4, 2)
    assert ours(torch.sum, x[0, 0], 0) == x[0, 0]
    assert ours(torch.sigmoid, torch.arange(3)).dtype == FP32
