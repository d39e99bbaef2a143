"""What a bound model's own code may do with a site's weight and values."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxprecision
from tests.support.helpers import BF16, BOUND, FP32, error, exact, head, mixed, randn, router


def bound(model, *inputs, **options):
    fxprecision.apply(model, inputs, **options)
    return model


def as_is_or_traced(model, traced):
    return torch.compile(model, backend="eager", fullgraph=True) if traced else model


DERIVED = {
    "joined": lambda x, w: F.linear(x, torch.cat([w, w[:8].detach() * 2])),
    "in chunks": lambda x, w: torch.cat([F.linear(x, part) for part in w.chunk(2)], -1),
    "narrowed": lambda x, w: F.linear(x, w.narrow(0, 0, 300)),
}


@pytest.mark.parametrize("form", DERIVED)
def test_a_weight_that_is_cut_or_joined_is_exact(form):
    x, weight = randn(8, 128), randn(320, 128)
    model = bound(head(weight, lambda m, x: DERIVED[form](x, m.lm_head.weight)), x)
    assert error(model(x), DERIVED[form](x.double(), weight.double())) < BOUND


def test_a_branch_that_the_example_did_not_take_is_exact():
    def forward(m, x, labels=None):
        if labels is None:
            return m.lm_head(x)
        return F.cross_entropy(F.linear(x, m.lm_head.weight), labels, reduction="none")

    x, weight, labels = randn(8, 128), randn(320, 128), torch.randint(320, (8,))
    want = F.cross_entropy(exact(x, weight), labels, reduction="none")
    assert error(bound(head(weight, forward), x)(x, labels), want) < BOUND


def test_a_loss_may_mix_the_sites_values_with_bf16_operands():
    def balanced(m, x):
        scores = m.gate(x).sigmoid()
        chosen = F.one_hot(scores.topk(2).indices, 16).sum(1)
        return F.binary_cross_entropy(scores, chosen.to(x.dtype))

    def weighted(m, x):
        return F.cross_entropy(m.lm_head(x), torch.arange(8), weight=m.shares)

    x, shares = randn(8, 128), torch.rand(320).bfloat16()
    models = (
        router(randn(16, 128, scale=0.1), balanced),
        head(randn(320, 128), weighted, shares=shares),
    )
    for model in models:
        got = bound(model, x)(x)
        assert error(got, model.double()(x.double())) < BOUND


def test_topk_weights_that_stay_in_fp32_are_not_rounded_by_a_cast_elsewhere():
    def forward(m, x):
        weights, ids = F.softmax(m.gate(x), -1, dtype=FP32).topk(2)
        return mixed(m, weights.to(x.dtype), ids), weights

    x, weight = randn(64, 128), randn(16, 128, scale=0.1)
    out, weights = bound(router(weight, forward, experts=randn(16, 128)), x)(x)
    assert out.dtype == BF16
    assert error(weights, exact(x, weight).softmax(-1).topk(2).values) < BOUND


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_a_dtype_read_from_the_logits_is_the_one_that_they_had(traced, dtype):
    def forward(m, x):
        logits = m.gate(x)
        weights = logits.to(FP32).softmax(-1).topk(2).values
        # These are told apart by their order alone.
        made = [torch.zeros(3, dtype=each) for each in (FP32, logits.dtype, FP32, logits.dtype)]
        return weights.to(logits.dtype) * x[:, :2], x.to(FP32), x.to(logits.dtype), *made

    x = randn(4, 128)
    model = bound(router(randn(8, 128), forward), x).to(dtype)
    got = as_is_or_traced(model, traced)(x.to(dtype))
    assert [t.dtype for t in got] == [dtype, FP32, dtype, FP32, dtype, FP32, dtype]


def test_a_dtype_read_from_logits_that_the_model_widened_stays_wide():
    def forward(m, x):
        logits = m.gate(x).to(FP32)
        return logits.softmax(-1).topk(2).values.to(logits.dtype)

    x, weight = randn(4, 128), randn(8, 128, scale=0.1)
    got = bound(router(weight, forward), x)(x)
    assert error(got, exact(x, weight).softmax(-1).topk(2).values) < BOUND


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_an_upcast_weight_that_is_kept_or_saved_has_its_values():
    def forward(m, x, keeps):
        wide = m.gate.weight.float()
        top = F.linear(x.float(), wide).softmax(-1).topk(2).values
        m.kept = wide if keeps else None
        return top.detach().sum() + (0 if keeps else Square.apply(wide))

    x, weight = randn(8, 128), randn(16, 128, scale=0.1)
    for example in (False, True):
        model = bound(router(weight, forward), x, example)
        model(x, True)
        assert torch.equal(model.kept, weight.float())
        model(x, False).backward()
        assert torch.equal(model.gate.weight.grad, 2 * weight)


def test_a_chunked_head_keeps_no_more_logits_alive_than_it_did():
    def forward(m, x):
        made = []
        for chunk in x.split(4):
            logits = m.lm_head(chunk).float() / 0.7
            made.append(weakref.ref(logits))
        m.alive = sum(each() is not None for each in made)
        return logits

    model, x = head(randn(320, 128), forward), randn(64, 128)
    with torch.no_grad():
        bound(model, x)(x)
    assert model.alive == 1


def test_torch_func_grad():
    x = randn(2, 128)
    model = bound(head(randn(320, 128)), x)
    total = torch.func.grad(lambda own: torch.func.functional_call(model, own, (x,)).sum())
    got = total(dict(model.named_parameters()))["lm_head.weight"]
    assert torch.equal(got, x.double().sum(0).expand(320, -1).bfloat16())


def test_a_data_parallel_replica_uses_its_own_weight():
    x, other = randn(2, 128), randn(320, 128)
    replica = bound(head(randn(320, 128)), x).lm_head._replicate_for_data_parallel()
    replica.weight, replica.bias = other, None
    assert error(replica(x), exact(x, other)) < BOUND


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = router(randn(16, 128))

    def forward(self, x, peeks=False):
        return self.mlp(x)[0]


class PeekingLayer(Layer):
    def forward(self, x, peeks=False):
        return x @ self.mlp.gate.weight.T if peeks else self.mlp(x)[0]


def test_a_layer_above_the_routers_parent_is_wrapped_only_if_its_code_names_the_router():
    x, layers = randn(4, 128), (Layer(), PeekingLayer())
    for layer in layers:
        layer.mlp.function = lambda m, x: m.gate(x).softmax(-1).topk(2)
        bound(nn.Sequential(layer), x)
    assert [type(layer) in (Layer, PeekingLayer) for layer in layers] == [True, False]
    assert error(layers[1](x, True), exact(x, layers[1].mlp.gate.weight)) < BOUND


def multiplied(x, weight):
    return (x * 1) @ weight.t()


class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return multiplied(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return torch.mm(grad, weight), torch.mm(grad.t(), x)


class WithSetup(WithContext):
    forward = staticmethod(multiplied)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


@pytest.mark.parametrize("then", [lambda z: z, lambda z: z.softmax(-1)], ids=["returned", "read"])
@pytest.mark.parametrize("function", [WithContext, WithSetup])
def test_a_compiled_site_in_an_autograd_function_has_its_backward_pass(function, then):
    x, weight, seed = (
        randn(4, 128).requires_grad_(),
        randn(320, 128, scale=0.1),
        torch.randn(4, 320),
    )
    model = bound(head(weight, lambda m, x: then(function.apply(x, m.lm_head.weight))), x)
    got, wide = torch.compile(model, backend="eager")(x), weight.double().requires_grad_()
    want = then(exact(x.detach(), wide))
    torch.autograd.backward([got, want], [seed, seed.double()])
    assert error(got, want) < BOUND
    assert error(model.lm_head.weight.grad, wide.grad) < 4e-3
