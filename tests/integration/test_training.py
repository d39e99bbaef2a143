"""Training through `torch.compile`: fused losses, ties, autocast and optimiser steps."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from tests.support.helpers import (
    BF16,
    BOUND,
    FP32,
    TinyMoE,
    compiled,
    error,
    exact,
    head,
    policy,
    randn,
    rewritten,
    router,
    tokens,
)  # fmt: skip
from tests.support.training import by_hand, losses_of

LOSSES = {
    "mean": lambda z, y: F.cross_entropy(z.float().view(-1, z.size(-1)), y.view(-1)),
    "shifted": lambda z, y: F.cross_entropy(
        z[:, :-1].contiguous().flatten(0, 1) / 0.7, y[:, 1:].flatten(), reduction="sum"
    ),
    "ignored": lambda z, y: F.cross_entropy(
        z.flatten(0, 1), y.flatten(), ignore_index=3, reduction="none"
    ),
    "gather": lambda z, y: z.log_softmax(-1).gather(-1, y.unsqueeze(-1)).squeeze(-1),
    "nll": lambda z, y: F.nll_loss(F.log_softmax(z, dim=-1).view(-1, 50), y.view(-1)),
}
KEPT = {
    "read by cross_entropy and the caller": lambda z, y: (LOSSES["ignored"](z[None], y), z)[::1],
    "label smoothing": lambda z, y: (F.cross_entropy(z, y, label_smoothing=0.1),),
    "more than one log-prob": lambda z, y: (z.log_softmax(-1).gather(-1, y[:, None].repeat(1, 2)),),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("form", LOSSES)
def test_a_head_that_feeds_only_a_loss_stores_no_logits(op_calls, form, dynamic):
    model = head(
        randn(50, 32, dtype=FP32, scale=0.3), lambda m, x, y: LOSSES[form](m.lm_head(x.float()), y)
    )
    x, labels = randn(2, 6, 32), torch.arange(12).view(2, 6)
    out, calls, report = rewritten(model, x, labels, dynamic=dynamic)
    assert "fxprecision::linear" not in calls
    assert report.sites[0].op == "log_probs"
    weight = model.lm_head.weight.detach().double().requires_grad_()
    want = LOSSES[form](F.linear(x.double(), weight), labels)
    assert error(out, want) < BOUND
    torch.autograd.backward([out.sum(), want.sum()])
    assert error(model.lm_head.weight.grad, weight.grad) < 2e-5


@pytest.mark.parametrize("reason", KEPT)
def test_logits_that_are_needed_are_kept_with_the_reason(reason):
    model = head(randn(50, 32), lambda m, x, y: KEPT[reason](m.lm_head(x), y))
    x, labels = randn(6, 32), torch.arange(6)
    out, _, report = rewritten(model, x, labels)
    assert reason.split()[-1] in report.sites[0].notes[0]
    assert error(out[0], KEPT[reason](exact(x, model.lm_head.weight), labels)[0]) < BOUND


def test_a_tied_weight_gets_both_gradients_and_stays_one_parameter():
    model, ids = TinyMoE(layers=0, tied=True), tokens()
    keys, wide = list(model.state_dict()), copy.deepcopy(model).double()
    compiled(model)(ids, ids.roll(1)).backward()
    F.cross_entropy(wide(ids).flatten(0, 1), ids.roll(1).flatten()).backward()
    assert error(model.embed.weight.grad, wide.embed.weight.grad) < 6e-3
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert [p.dtype for p in model.parameters()] == [BF16]
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    ("grad_dtype", "low", "high"), [("float32", 0, 2e-5), ("bfloat16", 1e-4, 4e-3)]
)
def test_fp32_masters_under_autocast_with_an_auxiliary_loss(grad_dtype, low, high):
    def loss(logits):
        weights = logits.softmax(-1).topk(2).values.to(torch.promote_types(logits.dtype, FP32))
        return weights[:, 0].sum() + logits.logsumexp(-1).square().mean()

    model = router(randn(8, 32, dtype=FP32, scale=0.2), lambda m, x: loss(m.gate(x).float()))
    x = randn(9, 32)
    with torch.autocast("cpu", BF16):
        out = compiled(model, policy=policy(grad_dtype=grad_dtype))(x)
    weight = model.gate.weight.detach().double().requires_grad_()
    torch.autograd.backward([out, loss(F.linear(x.double(), weight))])
    assert model.gate.weight.grad.dtype == FP32
    assert low <= error(model.gate.weight.grad, weight.grad) < high


def test_twenty_steps_follow_hand_written_fp32_sites():
    model = TinyMoE(layers=1).float()
    want = losses_of(by_hand(model))
    assert want[-1] < 0.8 * want[0]
    assert losses_of(compiled(model)) == pytest.approx(want, rel=1e-4)


def test_twenty_steps_in_bf16(aten_graphs):
    """Both runs are eager, since Inductor skips bf16 roundings outside the sites too."""
    model = TinyMoE(layers=1)
    want = losses_of(by_hand(model))
    fxprecision.apply(model, (tokens(), tokens()))
    assert losses_of(model) == pytest.approx(want, rel=1e-2)
