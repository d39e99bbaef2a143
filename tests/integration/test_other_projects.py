"""Routers and heads as other projects write them, compiled and bound, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxprecision
from tests.support.helpers import BF16, BOUND, FP32, error, randn

K = 128


def linear(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=weight.dtype)
    layer.weight.data.copy_(weight)
    return layer


def close(got, want, bound=BOUND):
    assert error(got, want) <= bound


def exact(x, weight):
    return x.detach().double() @ weight.detach().double().T


def same_ids(got, want):
    wrong = (got.sort(-1).values != want.sort(-1).values).any(-1)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} expert sets are wrong"


@pytest.fixture(params=["backend", "apply"])
def under_the_policy(request, aten_graphs):
    """Calls `check(run, model, *args)`, where `build()` gives the model and its `args`."""

    def put(build, check, grad=False):
        run, args = model, _ = build()
        with torch.set_grad_enabled(grad):
            if request.param == "apply":
                fxprecision.apply(model, args)
            else:
                run = torch.compile(model, backend="fxprecision")
            check(run, model, *args)

    return put


class Module(nn.Module):
    """A model from its parts and a forward function."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)

    def forward(self, *args):
        return self.body(self, *args)


def mix(x, experts, ids, weights):
    """Each expert is one vector that scales the token."""
    return (experts[ids] * weights.unsqueeze(-1)).sum(-2) * x


def table(rows):
    return nn.Embedding.from_pretrained(randn(rows, K), freeze=False)


class Projection(torch.autograd.Function):
    """A GEMM in a stated dtype, which saves its narrow operands."""

    @staticmethod
    def forward(ctx, x, weight, dtype):
        ctx.save_for_backward(x, weight)
        ctx.dtype = dtype
        return torch.mm(x.to(dtype), weight.to(dtype).t())

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return (
            torch.mm(grad, weight.to(ctx.dtype)).to(x.dtype),
            torch.mm(grad.t(), x.to(ctx.dtype)).to(weight.dtype),
            None,
        )


def test_head_after_a_buffer_filled_in_place_is_a_site(under_the_policy):
    def body(m, tokens):
        x = m.embed(tokens)
        out = torch.zeros_like(x)
        out[::2] += x[::2]
        return out, m.lm_head(out)

    def check(run, m, tokens):
        hidden, logits = run(tokens)
        close(logits, exact(hidden, m.lm_head.weight))

    under_the_policy(
        lambda: (
            Module(body, embed=table(512), lm_head=linear(randn(512, K))),
            (torch.arange(48),),
        ),
        check,
    )


def test_router_weight_stored_flat_is_a_site(under_the_policy):
    def router(m, x):
        return (
            F.linear(x.float(), m.weight.view(32, K).float())
            .float()
            .softmax(dim=-1)
            .topk(4, dim=-1)
        )

    def body(m, x):
        share, ids = m.router(x)
        return mix(x, m.experts, ids, share.to(x.dtype)), ids

    def build():
        return Module(
            body, router=Module(router, weight=randn(32 * K, scale=0.1)), experts=randn(32, K)
        ), (randn(512, K),)

    def check(run, m, x):
        with torch.autocast("cpu", BF16, enabled=x.dtype == BF16):
            ids = run(x)[1]
        same_ids(ids, exact(x, m.router.weight.view(32, K)).topk(4).indices)

    under_the_policy(build, check)


def test_experts_that_choose_their_tokens_choose_the_true_ones(under_the_policy):
    def body(m, x):
        logits = m.gate(x)
        affinity = F.softmax(logits.float(), dim=-1).to(logits.dtype).transpose(1, 2)
        chosen = torch.topk(affinity, k=32, dim=-1).indices
        share = affinity.gather(dim=-1, index=chosen)
        taken = x[torch.arange(len(x))[:, None, None], chosen]
        return (m.expert(taken).float() * share.unsqueeze(-1)).to(x.dtype), chosen

    def check(run, m, x):
        same_ids(run(x)[1], exact(x, m.gate.weight).softmax(-1).mT.topk(32).indices)

    under_the_policy(
        lambda: (
            Module(body, gate=linear(randn(32, K, scale=0.1)), expert=linear(randn(K, K))),
            (randn(4, 256, K),),
        ),
        check,
    )


def test_replayed_ids_scored_after_the_gather_get_true_weights(under_the_policy):
    def body(m, x, given):
        share = m.gate(x).gather(1, given).softmax(-1, dtype=FP32)
        return mix(x.float(), m.experts.float(), given, share), share

    def build():
        model = Module(body, gate=linear(randn(32, K, scale=0.1)), experts=randn(32, K))
        return model, (randn(64, K), torch.rand(64, 32).topk(4).indices)

    under_the_policy(
        build,
        lambda run, m, x, given: close(
            run(x, given)[1], exact(x, m.gate.weight).gather(1, given).softmax(-1)
        ),
    )


@pytest.mark.parametrize("under_the_policy", ["apply"], indirect=True)
def test_head_that_replaces_its_weight_is_exact_from_the_first_call(under_the_policy):
    def head(m, x):
        if m.fresh:
            m.fresh = False
            m.weight = nn.Parameter(F.normalize(m.weight))
        return F.linear(x, m.weight)

    def build():
        return Module(
            lambda m, x: m.lm_head(x), lm_head=Module(head, weight=randn(512, K), fresh=True)
        ), (randn(24, K),)

    def check(run, m, x):
        for _ in range(2):
            logits = run(x)
            close(m.lm_head.weight.double().norm(dim=1), torch.ones(512), 4e-3)
            close(logits, exact(x, m.lm_head.weight))

    under_the_policy(build, check)


def test_gate_inside_an_autograd_function_trains_on_true_experts(under_the_policy):
    def body(m, x):
        top, ids = Projection.apply(x, m.gate.weight, x.dtype).topk(4, dim=1)
        return mix(x, m.experts, ids, top.softmax(-1, dtype=FP32).type_as(top)), ids

    def check(run, m, x):
        out, ids = run(x)
        out.float().sum().backward()
        weight = m.gate.weight.detach().double().requires_grad_()
        top, want = (x.detach().double() @ weight.T).topk(4)
        same_ids(ids, want)
        mix(
            x.detach().double(), m.experts.detach().double(), want, top.softmax(-1)
        ).sum().backward()
        close(m.gate.weight.grad, weight.grad, 2e-2)

    def build():
        return (
            Module(body, gate=linear(randn(32, K, scale=0.1)), experts=randn(32, K)),
            (randn(512, K).requires_grad_(),),
        )

    under_the_policy(build, check, grad=True)


def test_loss_in_checkpointed_chunks_has_true_values_and_gradients(under_the_policy):
    def piece(x, weight, labels):
        return F.nll_loss((x @ weight.t()).float().log_softmax(-1), labels, reduction="none")

    def body(m, x, labels):
        pairs = zip(x.split(16), labels.split(16), strict=False)
        return torch.cat(
            [
                checkpoint(piece, rows, m.lm_head.weight, own, use_reentrant=False)
                for rows, own in pairs
            ]
        )

    def check(run, m, x, labels):
        loss = run(x, labels)
        wide = x.detach().double().requires_grad_()
        want = F.cross_entropy(
            wide @ m.lm_head.weight.detach().double().T, labels, reduction="none"
        )
        close(loss, want.detach())
        loss.sum().backward()
        want.sum().backward()
        close(x.grad, wide.grad, 2.5e-3)

    def build():
        return (
            Module(body, lm_head=linear(randn(512, K))),
            (randn(48, K).requires_grad_(), torch.randint(512, (48,))),
        )

    under_the_policy(build, check, grad=True)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="an older torch")
@pytest.mark.parametrize(("chunks", "reduction"), [(0, "none"), (8, "none"), (8, "sum")])
def test_head_inside_torch_linear_cross_entropy_is_a_site(under_the_policy, chunks, reduction):
    loss = {"reduction": reduction, "ignore_index": 3}
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunks) if chunks else None

    def body(m, tokens, labels):
        x = m.embed(tokens)
        return F.linear_cross_entropy(x, m.lm_head.weight, labels, **loss, options=options)

    def check(run, m, tokens, labels):
        close(
            run(tokens, labels),
            F.cross_entropy(exact(m.embed(tokens), m.lm_head.weight), labels, **loss),
        )

    def build():
        return (
            Module(body, embed=table(512), lm_head=linear(randn(512, K))),
            (torch.arange(48), torch.randint(12, (48,))),
        )

    under_the_policy(build, check, grad=True)


@pytest.mark.parametrize("axes", [1, 2])
def test_router_written_as_a_convolution(under_the_policy, axes):
    def body(m, x):
        return m.gate(x).softmax(1).topk(2, dim=1)

    def check(run, m, x):
        logits = exact(x.movedim(1, -1), m.gate.weight.flatten(1)) + m.gate.bias.double()
        weights, ids = run(x)
        want = logits.movedim(-1, 1).softmax(1).topk(2, dim=1)
        assert torch.equal(ids, want.indices)
        close(weights, want.values, 4e-3)

    def build():
        gate = (nn.Conv1d, nn.Conv2d)[axes - 1](K, 64, 1, dtype=BF16)
        return Module(body, gate=gate), (randn(4, K, *[(81,), (9, 9)][axes - 1]),)

    under_the_policy(build, check)


def test_ids_that_are_split_before_their_embedding(under_the_policy):
    def body(m, books):
        return m.lm_head(sum(m.embed(book) for book in books.unbind(-1)))

    def check(run, m, books):
        close(run(books), exact(m.embed(books[..., 0]) + m.embed(books[..., 1]), m.lm_head.weight))

    def build():
        model = Module(body, embed=table(512), lm_head=linear(randn(512, K)))
        return model, (torch.randint(512, (2, 24, 2)),)

    under_the_policy(build, check)
