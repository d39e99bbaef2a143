"""A bound site inside a checkpointed function, which the backward pass runs again."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxprecision
from tests.support.helpers import BF16, compiled, exact, head, mixed, randn, router


def test_a_checkpointed_loss_has_the_gradient_of_exact_logits():
    def forward(m, x, labels):
        def loss(x):
            return F.cross_entropy(F.linear(x, m.lm_head.weight), labels)

        return checkpoint(loss, x, use_reentrant=False)

    model, labels = head(randn(320, 128, scale=0.1), forward), torch.randint(320, (8,))
    x = randn(8, 128).requires_grad_()
    fxprecision.apply(model, (x, labels))
    model(x, labels).backward()
    wide = x.detach().double().requires_grad_()
    F.cross_entropy(exact(wide, model.lm_head.weight.detach()), labels).backward()
    assert (x.grad - wide.grad).norm() <= 1.01 * (wide.grad.bfloat16() - wide.grad).norm()


def test_a_reentrant_checkpoint_trains_the_experts_that_the_forward_pass_used():
    used = []

    def forward(m, x):
        def layer(x):
            weights, ids = F.linear(x, m.gate.weight).softmax(-1).topk(4)
            used.append(ids)
            return mixed(m, weights, ids)

        return checkpoint(layer, x, use_reentrant=True)

    model = router(randn(64, 128, scale=0.1), forward, experts=randn(64, 128))
    x = randn(1024, 128).requires_grad_()
    fxprecision.apply(model, (x,))
    model(x).sum().backward()
    want = exact(x, model.gate.weight).topk(4).indices
    assert [torch.equal(ids, want) for ids in used[-2:]] == [True, True]


@pytest.mark.usefixtures("aten_graphs")
def test_a_compiled_checkpoint_of_the_gemm_alone_gives_exact_experts():
    def forward(m, x):
        logits = checkpoint(lambda t: F.linear(t, m.gate.weight), x, use_reentrant=False)
        return logits.softmax(-1).topk(4).indices

    model, x = router(randn(64, 128, scale=0.05), forward), randn(512, 128)
    fxprecision.apply(model, (x,))
    assert torch.equal(compiled(model)(x), exact(x, model.gate.weight).topk(4).indices)


@pytest.mark.usefixtures("aten_graphs")
def test_a_compiled_checkpoint_of_a_whole_layer_keeps_its_dtype():
    def forward(m, x):
        return checkpoint(
            lambda t: mixed(m, *m.gate(t).softmax(-1).topk(2)), x, use_reentrant=False
        )

    model, x = router(randn(64, 128), forward, experts=randn(64, 128)), randn(8, 128)
    fxprecision.apply(model, (x,))
    assert compiled(model)(x).dtype == BF16
