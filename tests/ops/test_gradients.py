"""Backward passes and `log_probs`, against float64."""

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from fxprecision.ir.spec import Routing, Spec
from fxprecision.ir.steps import BIAS, Step, softcap_steps
from tests.kernels.test_kernels import FORMS, routed_in_float64
from tests.support.helpers import BF16, BOUND, FP16, FP32, error, exact, randn, slow


def leaves(m, n, k, device, dtypes=(BF16, BF16)):
    shapes = {(m, k): (dtypes[0], 1.0), (n, k): (dtypes[1], 3 * k**-0.5), (n,): (dtypes[1], 1.0)}
    return [
        randn(*s, dtype=d, scale=c, device=device).requires_grad_() for s, (d, c) in shapes.items()
    ]


def check_gradients(ours, theirs, inputs):
    """Both functions return a tuple of tensors, the second from float64 copies of the inputs."""
    wide = [t.detach().double().requires_grad_() for t in inputs]
    got, want = ours(*inputs), theirs(*wide)
    seeds = [torch.randn_like(t) for t in got]
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < BOUND
    got = torch.autograd.grad(got, inputs, seeds)
    want = torch.autograd.grad(want, wide, [seed.double() for seed in seeds])
    for leaf, a, b in zip(inputs, got, want, strict=True):
        assert a.dtype == leaf.dtype
        assert error(a, b) < error(b.to(leaf.dtype), b) * 1.05 + 2e-5


@pytest.mark.parametrize(
    "dtypes", [(BF16, BF16), (BF16, FP32), (FP32, FP32), (FP16, FP16)], ids=str
)
def test_linear(kernel_on, dtypes):
    kernel, device = kernel_on
    check_gradients(
        lambda x, w, b: (fxprecision.linear(x, w, b, scale=2.0, softcap=5.0, kernel=kernel),),
        lambda x, w, b: (5 * torch.tanh(exact(x, w, b) * 2 / 5),),
        leaves(21, 45, 70, device, dtypes),
    )


@pytest.mark.parametrize("form", FORMS)
def test_route(kernel_on, form):
    kernel, device = kernel_on
    experts, top_k, options = FORMS[form]
    options = {k: v for k, v in options.items() if k != "bias"}
    if "selection_bias" in options:
        options["selection_bias"] = randn(experts, dtype=FP32, scale=0.1, device=device)
    check_gradients(
        lambda x, w, b: fxprecision.route(x, w, top_k, bias=b, kernel=kernel, **options)[:1],
        lambda x, w, b: routed_in_float64(x, w, top_k, bias=b, **options)[:1],
        leaves(9, experts, 40, device, (BF16, FP32)),
    )


def log_probs_in_float64(logits, labels):
    log_p = logits.log_softmax(-1)
    picked = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return picked * (labels >= 0), -(log_p.exp() * log_p).sum(-1) * (labels >= 0)


@pytest.mark.parametrize(
    ("softcap", "dtype"), [(None, BF16), (4.0, FP32), slow(4.0, BF16), slow(None, FP32)], ids=str
)
def test_log_probs(kernel_on, softcap, dtype):
    kernel, device = kernel_on
    m, n = (19, 1200) if kernel == "triton" and device == "cpu" else (1030, 2100)
    labels = torch.randint(n, (m,), device=device)
    labels[:3] = torch.tensor([-100, 0, n - 1])
    options = {"softcap": softcap, "temperature": 0.7, "entropy": True, "kernel": kernel}

    def reference(x, w, b):
        logits = exact(x, w, b)
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        return log_probs_in_float64(logits / 0.7, labels)

    inputs = leaves(m, n, 24, device, (dtype, dtype))
    check_gradients(
        lambda x, w, b: fxprecision.log_probs(x, w, labels, bias=b, **options), reference, inputs
    )
    runs = [fxprecision.log_probs(*inputs[:2], labels, **options) for _ in range(2)]
    assert all(map(torch.equal, *runs))


def test_log_probs_with_a_masked_vocabulary_and_batched_labels(kernel_on):
    kernel, device = kernel_on
    x, weight, _ = leaves(6, 300, 16, device)
    mask = torch.zeros(300, device=device).masked_fill(
        torch.arange(300, device=device) >= 40, -torch.inf
    )
    labels = torch.randint(40, (2, 3), device=device, dtype=torch.int32)
    got = fxprecision.log_probs(
        x.view(2, 3, 16), weight, labels, bias=mask, entropy=True, kernel=kernel
    )
    want = log_probs_in_float64(exact(x.view(2, 3, 16), weight[:40]), labels.long())
    assert max(map(error, got, want)) < BOUND
    sum(got).sum().backward()
    assert weight.grad.isfinite().all()
    assert not weight.grad[40:].any()


@pytest.mark.parametrize("label", [50, -1])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_label_out_of_range_is_an_error(label, backend):
    x, weight, _ = leaves(2, 50, 8, "cpu")
    function = fxprecision.log_probs
    function = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    with pytest.raises(IndexError, match=f"label {label} is outside the vocabulary of 50"):
        function(x, weight, torch.tensor([3, label]))


def test_log_probs_of_no_tokens():
    x, weight, _ = leaves(0, 50, 8, "cpu")
    result = fxprecision.log_probs(x, weight, torch.zeros(0, dtype=torch.int64))
    result.sum().backward()
    assert result.shape == (0,)
    assert not weight.grad.any()


@pytest.mark.parametrize("fused", [False, True])
def test_a_frozen_weight_costs_no_gemm(op_calls, fused):
    x, weight, _ = leaves(5, 50, 8, "cpu")
    labels, weight = torch.arange(5), weight.detach()
    loss = fxprecision.log_probs(x, weight, labels) if fused else fxprecision.linear(x, weight)
    loss.sum().backward()
    assert [call.result.shape for call in op_calls if call.spec.role == "grad"] == [x.shape]


def test_backward_splits_the_gradient_and_widens_no_operand(op_calls):
    x, weight, _ = leaves(5, 50, 8, "cpu")
    fxprecision.linear(x, weight).square().sum().backward()
    assert [(call.x.dtype, call.weight.dtype) for call in op_calls[1:]] == [(FP32, BF16)] * 2


def test_the_functions_compile_whole_with_dynamic_shapes():
    x, weight, bias = leaves(6, 16, 8, "cpu")

    def function(x, labels, temperature):
        mix = fxprecision.route(x, weight, 2, scale=temperature)[0]
        picked = fxprecision.log_probs(x, weight, labels, temperature=temperature)
        return fxprecision.linear(x, weight, bias, softcap=3.0).sum() + mix.sum() + picked.sum()

    traced = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, temperature in ((6, 0.5), (4, 2.0)):
        arguments = (x[:rows], torch.arange(rows), temperature)
        assert torch.equal(traced(*arguments), function(*arguments))


def test_opcheck():
    ops = torch.ops.fxprecision
    x, weight, bias = leaves(5, 12, 8, "cpu", (FP32, FP32))
    labels, plain = torch.arange(5), [t.detach() for t in (x, weight, bias)]
    capped = Spec(steps=(BIAS, *softcap_steps(3.0)), entropy=True).encode()
    routed = Spec(routing=Routing(2, (Step("sigmoid"), BIAS), (Step("sigmoid"),))).encode()
    stats = ops.token_stats(*plain, labels, capped)
    cases = [
        (ops.linear.default, (x, weight, bias, capped)),
        (ops.linear.inference, (*plain, capped)),
        (ops.route.default, (x, weight, bias, torch.randn(12), routed)),
        (ops.route.inference, (*plain, None, routed)),
        (ops.token_stats.default, (x, weight, bias, labels, capped)),
        (ops.token_stats.inference, (*plain, labels, capped)),
        (ops.token_stats_grad.default, (*plain, labels, stats, stats, [True, False, True], capped)),
        (ops.checked_labels.default, (labels, 12, -100)),
        (ops.cast.default, (x, BF16)),
        (ops.cast.inference, (plain[0], FP32)),
    ]
    for op, arguments in cases:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
    assert F.cross_entropy(exact(*plain[:2]), labels).item() == pytest.approx(
        -fxprecision.log_probs(*plain[:2], labels).mean().item()
    )
