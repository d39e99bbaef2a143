"""Ignored tokens, temperatures, gradient dtypes and the scalar loss, against float64."""

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from fxprecision.ir.spec import Spec
from fxprecision.ir.steps import BIAS, TOKEN, Step, softcap_steps
from fxprecision.kernels import dispatch
from fxprecision.ops import label_ops
from tests.ops.test_gradients import check_gradients, leaves, log_probs_in_float64
from tests.support.helpers import BF16, BOUND, FP16, FP32, error, exact, head, randn, rewritten


def labels_of(m, n, ignored, device="cpu"):
    return torch.randint(n, (m,)).masked_fill(torch.rand(m) < ignored, -100).to(device)


@pytest.mark.parametrize("ignored", [0.0, 0.7, 1.0])
def test_the_scalar_loss_and_per_token_temperatures(kernel_on, ignored):
    kernel, device = kernel_on
    labels, each = labels_of(270, 75, ignored, device), torch.rand(270, device=device) + 0.5
    steps = (BIAS, *softcap_steps(4.0), Step("div", TOKEN))
    spec = Spec(steps=steps, kernel=kernel).encode()

    def ours(x, w, b):
        x = x.masked_fill(labels[:, None] < 0, torch.nan)  # padding may hold anything
        options = {"bias": b, "softcap": 4.0, "temperature": each, "kernel": kernel}
        return (
            label_ops.label_loss(x, w, b, labels, -100, "sum", False, each, spec),
            fxprecision.log_probs(x, w, labels, **options),
        )

    def theirs(x, w, b):
        picked = log_probs_in_float64(4 * torch.tanh(exact(x, w, b) / 4) / each[:, None], labels)[0]
        return -picked.sum(), picked

    check_gradients(ours, theirs, leaves(270, 75, 24, device, (FP32, FP32)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_batch_with_no_label_has_the_zero_gradient_that_torch_gives(kernel_on, reduction):
    """Dividing by the count of labels makes the loss NaN, and its gradient infinite."""
    kernel, device = kernel_on
    operands, labels = leaves(6, 20, 24, device), labels_of(6, 20, 1.0, device)
    spec = Spec(steps=(BIAS,), kernel=kernel).encode()
    ours = label_ops.label_loss(*operands, labels, -100, reduction, False, None, spec)
    theirs = F.cross_entropy(exact(*operands), labels, reduction=reduction)
    got, want = (torch.autograd.grad(loss.sum() / 0, operands) for loss in (ours, theirs))
    assert all(map(torch.equal, got, want))


def test_a_scalar_loss_multiplies_each_active_token_three_times_and_no_more(op_calls):
    model = head(randn(90, 32), lambda m, x, y: F.cross_entropy(m.lm_head(x).float(), y))
    x, labels = randn(300, 32).requires_grad_(), labels_of(300, 90, 0.5)
    loss = rewritten(model, x, labels)[0]
    before = len(op_calls)
    loss.backward()
    matmuls = [call for call in op_calls if call.tail != "stats_grad"]
    assert len(op_calls) == before
    assert (
        sum(call.x.numel() * len(call.weight) for call in matmuls)
        == 3 * 90 * 32 * (labels >= 0).sum()
    )
    assert max(len(call.x) for call in op_calls if call.tail == "stats") <= 300 // 4


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(FP32, 0, 2e-5), (BF16, 1e-4, 4e-3), (FP16, 2e-5, 1e-3)]
)
def test_grad_dtype(kernel_on, dtype, low, high):
    kernel, device = kernel_on
    (x, weight, _), labels = leaves(20, 50, 24, device, (BF16, FP32)), labels_of(20, 50, 0, device)
    wide = weight.detach().double().requires_grad_()
    fxprecision.log_probs(x, weight, labels, grad_dtype=dtype, kernel=kernel).sum().backward()
    log_probs_in_float64(exact(x.detach(), wide), labels)[0].sum().backward()
    assert low <= error(weight.grad, wide.grad) < high


@pytest.mark.parametrize("shape", [(), (3, 1), (3, 4)], ids=str)
def test_a_learnt_temperature_gets_its_gradient(shape):
    x, weight, labels = randn(3, 4, 16), randn(30, 16, scale=0.3), labels_of(12, 30, 0.2).view(3, 4)
    check_gradients(
        lambda t: (fxprecision.log_probs(x, weight, labels, temperature=t),),
        lambda t: log_probs_in_float64(exact(x, weight) / t[..., None], labels)[:1],
        [(torch.rand(shape) + 0.5).requires_grad_()],
    )


@pytest.mark.parametrize(
    ("temperature", "cause"),
    [(0, "positive"), (torch.tensor([1.0, -2.0]), "got -2"), (torch.ones(3), "for each label")],
)
def test_a_bad_temperature_is_named(temperature, cause):
    with pytest.raises(ValueError, match=cause):
        fxprecision.log_probs(randn(2, 8), randn(5, 8), torch.arange(2), temperature=temperature)


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint8, torch.uint16], ids=str)
def test_labels_in_a_dtype_too_small_for_the_vocabulary(dtype):
    x, weight, labels = randn(2, 8), randn(70000, 8), torch.tensor([1, 156])  # 156 is uint8's -100
    want = log_probs_in_float64(exact(x, weight), labels)[0]
    assert error(fxprecision.log_probs(x, weight, labels.to(dtype)), want) < BOUND


FUSED = {
    "slice": lambda z, t: 3 * torch.tanh(z[..., :47].float() / 3),
    "shifted slice": lambda z, t: z.view(2, 6, 50)[:, :, 2:].narrow(-1, 0, 45) / 2,
    "temperature": lambda z, t: z.float() / t[..., None],
    "for each sequence": lambda z, t: (t[:, :1, None] * z[..., :47]).tanh().view(12, 47) * 2,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("form", FUSED)
def test_a_vocabulary_slice_or_a_temperature_for_each_token_is_fused(form, dynamic):
    def loss(logits, t, y):
        logits = FUSED[form](logits, t)
        return F.cross_entropy(logits.reshape(12, -1), y)

    weight, bias = randn(50, 32, dtype=FP32, scale=0.3), randn(50, dtype=FP32)
    model = head(weight, lambda m, x, t, y: loss(m.lm_head(x.float()), t, y), bias=bias)
    x, t, labels = randn(2, 6, 32), torch.rand(2, 6) + 0.5, labels_of(12, 45, 0.2)
    out, _, report = rewritten(model, x, t, labels, dynamic=dynamic)
    assert report.sites[0].op == "log_probs"
    wide = [p.detach().double().requires_grad_() for p in model.parameters()]
    logits = exact(x, *wide)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        want = loss(logits, t.double(), labels)
    torch.autograd.backward([out, want])
    assert error(out, want) < BOUND
    assert max(error(p.grad, q.grad) for p, q in zip(model.parameters(), wide, strict=True)) < 2e-5


def _picked(z, y):
    return z.gather(-1, y.unsqueeze(-1)).squeeze(-1)


def _in_place(z, y):
    picked = _picked(z, y)
    picked -= z.logsumexp(-1)
    return picked


def _row_by_row(z):
    return torch.stack([torch.logsumexp(row, dim=-1) for row in z])


DIFFERENCES = {
    "plain": lambda z, y: _picked(z, y) - z.logsumexp(-1),
    "kept axis": lambda z, y: z.take_along_dim(y[..., None], 2) - z.logsumexp(2, keepdim=True),
    "turned round": lambda z, y: torch.logsumexp(z, dim=-1) - z.gather(2, y[..., None])[..., 0],
    "negated": lambda z, y: -_picked(z, y) + z.logsumexp(-1),
    "in place": _in_place,
    "row by row": lambda z, y: _picked(z, y) - _row_by_row(z),
    "one row": lambda z, y: _picked(z[:1], y[:1]) - _row_by_row(z[:1]),
    "flat": lambda z, y: _picked(z.view(-1, 50), y.view(-1)).view_as(y) - z.logsumexp(-1),
    "written twice": lambda z, y: _picked(z[:, :-1] / 2, y[:, 1:]) - (z[:, :-1] / 2).logsumexp(-1),
    "before the gather": lambda z, y: _picked(z - z.logsumexp(-1, keepdim=True), y),
}
LOOK_ALIKES = {
    "other tokens": lambda z, y: _picked(z[:, 1:], y[:, 1:]) - z[:, :-1].logsumexp(-1),
    "other scale": lambda z, y: _picked(z, y) - (z / 2).logsumexp(-1),
    "broadcast": lambda z, y: z.gather(2, y[..., None]) - z.logsumexp(-1)[:, None],
    "a sum": lambda z, y: _picked(z, y) + z.logsumexp(-1),
    "z-loss": lambda z, y: _picked(z, y) - (total := z.logsumexp(-1)) + total.square(),
    "detached": lambda z, y: _picked(z, y) - z.logsumexp(-1).detach(),
    "rows swapped": lambda z, y: _picked(z, y) - torch.stack([z[i].logsumexp(-1) for i in (1, 0)]),
}


@pytest.mark.parametrize("form", [*DIFFERENCES, *LOOK_ALIKES])
def test_gather_less_logsumexp_is_fused_only_where_it_is_a_log_prob(form):
    written = (DIFFERENCES | LOOK_ALIKES)[form]
    weight = randn(50, 32, dtype=FP32, scale=0.3)
    model = head(weight, lambda m, x, y: written(m.lm_head(x.float()), y))
    x, labels = randn(2, 6, 32), labels_of(12, 50, 0).view(2, 6)
    out, calls, report = rewritten(model, x, labels, dynamic=form in ("plain", "flat") or None)
    wide = weight.double().requires_grad_()
    want, seed = written(exact(x, wide), labels), torch.randn(out.shape)
    torch.autograd.backward([out, want], [seed, seed.double()])
    assert error(out, want) < BOUND
    assert error(model.lm_head.weight.grad, wide.grad) < 2e-5
    (site,), fused = report.sites, form in DIFFERENCES
    assert (site.op == "log_probs", "logsumexp" in calls, bool(site.notes)) == (
        fused,
        not fused,
        not fused,
    )


@pytest.mark.parametrize("w_dtype", [BF16, FP32], ids=str)
def test_invariant_log_probs_have_the_same_bits_in_any_batch(kernel_on, w_dtype):
    kernel, device = kernel_on
    m, n = (1100, 2100) if kernel == "auto" else (21, 150)
    x, weight = randn(m, 72, device=device), randn(n, 72, dtype=w_dtype, scale=0.3, device=device)
    labels, each = labels_of(m, n, 0.2, device), torch.rand(m, device=device) + 0.5
    labels[-1] = n - 1
    options = {"softcap": 9.0, "entropy": True, "batch_invariant": True, "kernel": kernel}
    results = [
        torch.stack(
            fxprecision.log_probs(x[-b:], weight, labels[-b:], temperature=each[-b:], **options)
        )
        for b in (m, 1, 18)
    ]
    assert all(torch.equal(some, results[0][:, -some.shape[1] :]) for some in results[1:])
    want = log_probs_in_float64(9 * torch.tanh(exact(x, weight) / 9) / each[:, None], labels)
    assert error(results[0], torch.stack(want)) < BOUND


def test_a_batch_invariant_rule_keeps_the_fused_loss_and_the_bits_of_log_probs():
    x, weight, labels = randn(40, 64), randn(2100, 64, scale=0.3), labels_of(40, 2100, 0)
    model = head(weight, lambda m, x, y: F.cross_entropy(m.lm_head(x).float(), y))
    alone = labels.where(torch.arange(40) == 7, -100)
    loss, _, report = rewritten(model, x, alone, policy="reproducible")
    assert report.sites[0].op == "log_probs"
    assert torch.equal(-loss, fxprecision.log_probs(x, weight, labels, batch_invariant=True)[7])


def test_a_bias_after_a_scale_keeps_the_logits_and_its_gradient():
    model = head(randn(50, 32), lambda m, x, y: F.cross_entropy(m.lm_head(x).float() * 3 + m.b, y))
    model.b = torch.nn.Parameter(torch.zeros(50))
    x = randn(6, 32, scale=0.1)
    labels = torch.arange(6)
    out, _, report = rewritten(model, x, labels)
    out.backward()
    want = (exact(x, model.lm_head.weight) * 3).softmax(-1) - F.one_hot(labels, 50)
    assert error(model.b.grad, want.mean(0)) < 2e-5
    assert "before any scale" in report.sites[0].notes[0]


def test_steps_that_read_a_value_for_each_column(kernel_on):
    kernel, device = kernel_on
    spec = Spec(steps=(Step("mul", "column"), Step("tanh")), kernel=kernel).encode()
    check_gradients(
        lambda x, w, c: (torch.ops.fxprecision.linear(x, w, c, spec),),
        lambda x, w, c: ((exact(x, w) * c).tanh(),),
        leaves(7, 19, 24, device),
    )
    with pytest.raises(ValueError, match="needs a value for each column"):
        dispatch.run("store", spec, *leaves(7, 19, 24, device)[:2])


def test_a_learnt_scale_is_refused():
    scale = torch.nn.Parameter(torch.tensor(2.0))
    with pytest.raises(TypeError, match="scale"):
        fxprecision.linear(torch.randn(4, 64), torch.randn(8, 64), scale=scale)
