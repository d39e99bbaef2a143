"""What autograd shows of its transforms, functions and checkpoints."""

import torch
from torch.utils.checkpoint import checkpoint

from fxprecision._torch import autograd, dynamo_hints


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, look):
        ctx.look = look
        return x + look()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.look(), None


def test_where_a_call_stands():
    x = torch.zeros(1, requires_grad=True)
    result = Noting.apply(x, autograd.in_backward)
    result.backward()
    assert (result, x.grad, autograd.is_function_node(result.grad_fn)) == (0, 1, True)
    assert (Noting.apply(x, autograd.in_function_forward), autograd.in_function_forward()) == (
        1,
        False,
    )
    assert dynamo_hints.user_line()[0] == __file__
    traced = torch.compile(
        lambda x: (Noting.apply(x, autograd.in_traced_function), autograd.in_traced_function()),
        backend="eager",
        fullgraph=True,
    )
    assert traced(x) == (1, False)


def test_blocks_that_a_backward_pass_repeats():
    counts = []

    def look():
        counts.append(len(list(autograd.recomputers(None, 1))))
        return 1

    x = torch.zeros(1, requires_grad=True)
    look()
    checkpoint(lambda x: x + look(), x, use_reentrant=False)
    Noting.apply(x, look)
    assert counts == [0, 1, 1]


def test_a_repeat_can_be_wrapped():
    order = []

    def wrap(repeat, *arguments):
        order.append("wrap")
        return repeat(*arguments)

    def look():
        order.append("body")
        for block, _ in autograd.recomputers():
            autograd.around_repeat(block, wrap)
        return 1

    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: (x + look()).sin(), x, use_reentrant=False).backward()
    Noting.apply(x, look).backward()
    assert order == ["body", "wrap", "body"] * 2


def test_hooked_recomputer():
    seen = []
    x = torch.ones(2, requires_grad=True)
    checkpoint(
        lambda x: seen.append(autograd.hooked_recomputer()) or x.sin(), x, use_reentrant=False
    )
    assert callable(seen[0].recompute_fn)
    assert autograd.hooked_recomputer() is None


def test_outside_transforms():
    x, seen = torch.ones(2), []
    torch.func.grad(lambda y: seen.append((y, autograd.outside_transforms(y))) or y.sum())(x)
    assert seen[0][0] is not x
    assert seen[0][1] is x
