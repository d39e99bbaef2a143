"""The op behind every recurrent layer, on each family of kernels."""

import pytest
import torch
import torch.nn.functional as F

import fxprecision  # noqa: F401
from fxprecision.kernels.body.recurrence import PADDING, START, TOKEN
from tests.support.helpers import BF16, FP32, error

# Groups, heads, K, V, the decays of a head, and whether it is the delta rule.
FORMS = {
    "gated delta": (1, 2, 24, 20, 1, True),
    "kda": (1, 1, 16, 6, 16, True),
    "mamba-2": (1, 2, 32, 8, 1, False),
    "mamba": (1, 5, 12, 1, 12, False),
}


def operands(form, rows, tokens, dtype, memory=30):
    groups, heads, depth, width, decays, _ = FORMS.get(form, form)
    torch.manual_seed(0)
    q, k = torch.randn(2, rows, tokens, groups, depth).to(dtype)
    decay = -torch.rand(rows, tokens, heads, decays) * 2 / memory
    return [
        q,
        k,
        torch.randn(rows, tokens, heads, width).to(dtype),
        decay,
        decay[..., 0] * -memory / 2,
    ]


def written_out(q, k, v, decay, beta, delta):
    """One sequence in float64, with S as [K, V]."""
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    if delta:
        q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
        q = q / q.shape[-1] ** 0.5
    state, outs = q.new_zeros(*q.shape[1:], v.shape[2]), []
    for t in range(len(q)):
        state = state * decay[t, :, :, None].double().exp()
        rest = v[t] - torch.einsum("hk,hkv->hv", k[t], state) * delta
        state = state + torch.einsum("h,hk,hv->hkv", beta[t].double(), k[t], rest)
        outs.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(outs)


@pytest.fixture
def scan(body):
    def run(form, tensors, state=None, marks=None):
        delta, moved = FORMS.get(form, form)[-1], [x.to(body.device) for x in tensors]
        marks = None if marks is None else marks.to(body.device)
        out, state = torch.ops.fxprecision.scan(
            *moved, state, marks, delta, delta, FP32, body.kernel
        )
        return out.cpu(), state

    return run


def in_steps(scan, form, tensors, sizes, marks=None):
    state, outs = None, []
    for part in torch.arange(tensors[0].shape[1]).split(sizes):
        own = None if marks is None else marks[:, part]
        out, state = scan(form, [x[:, part] for x in tensors], state, own)
        outs.append(out)
    return torch.cat(outs, 1)


@pytest.mark.parametrize("form", FORMS)
def test_any_split_padding_and_packing_give_the_same_bits(scan, form):
    tensors = operands(form, 1, 134, BF16)
    want = scan(form, tensors)[0][0]
    assert error(want, written_out(*(x[0] for x in tensors), FORMS[form][-1])) < 1e-5
    # A sequence of NaN, a step of padding alone, the real sequence with a hole, and NaN again.
    marks = torch.tensor([TOKEN] * 5 + [PADDING] * 2 + [START] + [TOKEN] * 138, dtype=torch.int8)
    marks[40:43] = PADDING
    places = marks.nonzero()[5:-2, 0]
    spoiled = [x.new_full((1, len(marks), *x.shape[2:]), torch.nan) for x in tensors]
    for target, x in zip(spoiled, tensors, strict=True):
        target[:, places] = x
    got = in_steps(scan, form, spoiled, [9, 1, 30, 2, 30, 1, 1, 1, 71], marks[None])[0]
    assert torch.equal(got[places], want)
    assert not got[marks == PADDING].any() and got[-2:].isnan().all()


@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients_through_a_cached_state_are_those_of_float64(scan, form):
    tensors = [x.requires_grad_() for x in operands(form, 1, 80, FP32)]
    marks = torch.full((1, 80), TOKEN, dtype=torch.int8)
    marks[0, 20], marks[0, 76] = PADDING, START
    got, weights = (
        in_steps(scan, form, tensors, [7, 73], marks)[0],
        torch.randn(tensors[2].shape[1:]),
    )
    want = torch.zeros_like(got, dtype=torch.float64)
    for places in ([*range(20), *range(21, 76)], [*range(76, 80)]):
        want[places] = written_out(*(x[0, places] for x in tensors), FORMS[form][-1])
    assert error(got, want) < 5e-7
    grads = [torch.autograd.grad((out * weights).sum(), tensors) for out in (got, want)]
    for ours, exact in zip(*grads, strict=True):
        assert error(ours, exact) < 3e-6


@pytest.mark.parametrize("form", [(2, 4, 128, 128, 1, True), (1, 2, 40, 70, 40, True)])
def test_heads_of_several_strips_in_a_batch(form):
    tensors = [x.requires_grad_() for x in operands(form, 2, 150, FP32, memory=1000)]
    got = torch.ops.fxprecision.scan(*tensors, None, None, True, True, FP32, "auto")[0]
    want = torch.stack([written_out(*(x[row] for x in tensors), True) for row in range(2)])
    assert error(got, want) < 1e-6
    grads = [torch.autograd.grad(out.square().sum(), tensors) for out in (got, want)]
    assert max(error(*pair) for pair in zip(*grads, strict=True)) < 3e-6


def test_the_op_keeps_the_rules_of_a_custom_op():
    tensors = [x.requires_grad_() for x in operands("gated delta", 2, 5, BF16)]
    state = torch.randn(2, 2, 24, 20).mT.requires_grad_()
    arguments = (*tensors, state, torch.ones(1, 5, dtype=torch.int8), True, True, BF16, "auto")
    assert set(torch.library.opcheck(torch.ops.fxprecision.scan.default, arguments).values()) == {
        "SUCCESS"
    }


def test_operands_that_do_not_fit_are_refused():
    tensors, rest = operands("mamba-2", 2, 5, BF16), (None, False, False, FP32, "auto")
    with pytest.raises(ValueError, match="of another batch"):
        torch.ops.fxprecision.scan(*tensors, torch.zeros(1, 2, 8, 32), *rest)
    with pytest.raises(ValueError, match="do not fit"):
        torch.ops.fxprecision.scan(*tensors[:4], F.pad(tensors[4], (0, 1)), None, *rest)
