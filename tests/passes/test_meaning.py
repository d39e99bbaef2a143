"""A rewritten graph keeps its program's shapes, aliasing and gradients, and still runs."""

import pytest
import torch

import fxprecision
from tests.support.helpers import (
    BF16,
    BOUND,
    FP32,
    compiled,
    error,
    exact,
    head,
    mixed,
    randn,
    router,
)

pytestmark = pytest.mark.usefixtures("aten_graphs")


@pytest.fixture(params=["backend", "apply"])
def under(request):
    """Return a model under a policy, in each of the two ways."""

    def put(model, *inputs, policy="accurate"):
        if request.param == "backend":
            return compiled(model, policy=policy)
        fxprecision.apply(model, inputs, policy=policy)
        return model

    return put


def test_fp32s_lowest_value_can_mask_logits_that_a_policy_keeps_in_bf16(under):
    def forward(m, x):
        return m.lm_head(x).float().masked_fill(torch.arange(320) >= 317, torch.finfo(FP32).min)

    x = randn(8, 128)
    got = under(head(randn(320, 128), forward), x, policy="bf16")(x)
    assert (got[:, 317:] == torch.finfo(BF16).min).all()


def test_a_cast_that_asks_for_a_copy_makes_one(under):
    def forward(m, x):
        logits = m.lm_head(x).float()
        return logits, logits.to(FP32, copy=True).div_(0.5)

    x, weight = randn(8, 128), randn(320, 128)
    logits, doubled = under(head(weight, forward), x)(x)
    assert error(logits, exact(x, weight)) < BOUND
    assert torch.equal(doubled, 2 * logits)


def test_scores_that_cross_a_graph_break_can_meet_a_bf16_matmul():
    def forward(m, x):
        scores = m.gate(x).softmax(-1)
        out = mixed(m, *scores.topk(2))
        torch._dynamo.graph_break()
        return out + scores @ m.experts

    model, x = router(randn(16, 128, scale=0.1), forward, experts=randn(16, 128)), randn(8, 128)
    got = compiled(model)(x)
    assert got.dtype == BF16
    assert error(got, model(x)) < 0.05


def test_logits_made_without_gradients_get_none_from_a_fused_log_prob():
    def forward(m, x, labels):
        with torch.no_grad():
            old = m.lm_head(x)
        old = old.log_softmax(-1).gather(-1, labels)
        return (m.lm_head(x).log_softmax(-1).gather(-1, labels) - old).exp().mean()

    x, weight, labels = randn(8, 128), randn(320, 128, scale=0.1), torch.randint(320, (8, 1))
    model, wide = head(weight, forward), head(weight.double(), forward)
    compiled(model)(x, labels).backward()
    wide(x.double(), labels).backward()
    assert error(model.lm_head.weight.grad, wide.lm_head.weight.grad) < 4e-3


def test_topk_weights_picked_without_gradients_get_none_from_fused_routing():
    def forward(m, x):
        scores = m.gate(x).softmax(-1)
        with torch.no_grad():
            weights, ids = scores.topk(2)
        return mixed(m, weights, ids).sum()

    model = router(randn(16, 128), forward, experts=randn(16, 128))
    assert not compiled(model)(randn(8, 128)).requires_grad


def test_a_squeeze_of_the_logits_leaves_top_1_its_axis():
    def forward(m, x):
        return mixed(m, *m.gate(x).squeeze().softmax(-1).topk(1))

    model = router(randn(16, 128), forward, experts=randn(16, 128))
    assert compiled(model)(randn(1, 8, 128)).shape == (8, 128)
