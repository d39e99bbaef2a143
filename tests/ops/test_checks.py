"""No call kills the process, and no derivative is silently wrong."""

import json

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from fxprecision.ir.spec import Routing, Spec, decode
from fxprecision.ir.steps import Step
from fxprecision.kernels import dispatch
from tests.kernels.test_kernels import routed_in_float64
from tests.support.helpers import BOUND, FP32, error, exact, randn

OPS, PLAIN = torch.ops.fxprecision, Spec().encode()


def routed(top_k, **fields):
    return Spec(routing=Routing(top_k, **fields)).encode()


def freed(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)
    return tensor


def stats_grad(x, w, stats):
    return OPS.token_stats_grad(x, w, None, torch.arange(4), stats, stats, [True] * 3, PLAIN)


BAD_CALLS = {
    "freed or shrunk to 0": lambda x, w: fxprecision.linear(x, freed(w)),
    "shrunk to 64": lambda x, w: fxprecision.route(freed(x[None], 64), w, 2),
    "has been freed": lambda x, w: fxprecision.log_probs(x, freed(w), torch.arange(4)),
    "top_k must be from 1 to the 16": lambda x, w: OPS.route(x, w, None, None, routed(4096)),
    "groups must divide": lambda x, w: OPS.route(x, w, None, None, routed(2, groups=64)),
    "with routing": lambda x, w: OPS.linear(x, w, None, routed(2)),
    "without routing": lambda x, w: OPS.route(x, w, None, None, PLAIN),
    r"\[\.\.\., K\]": lambda x, w: stats_grad(randn(4, 999), w, torch.zeros(4, 4)),
    r"as \[4, 4\]": lambda x, w: stats_grad(x, w, torch.zeros(4, 1)),
    "unknown step 'cube'": lambda x, w: OPS.linear(
        x, w, None, Spec(steps=(Step("cube"),)).encode()
    ),
    "whole row": lambda x, w: OPS.linear(x, w, None, Spec(steps=(Step("softmax"),)).encode()),
    "not a spec": lambda x, w: OPS.linear(x, w, None, "[]"),
    "unknown tail": lambda x, w: dispatch.run("stores", PLAIN, x, w),
    "outside the 16 experts": lambda x, w: fxprecision.route(x, w, 1, ids=torch.full((4, 1), 16)),
    "repeated id": lambda x, w: fxprecision.route(x, w, 2, ids=torch.ones(4, 2).int()),
    "only some": lambda x, w: fxprecision.route(x, w, 2, ids=torch.tensor([[3, -1]] * 4)),
    "2 ids for each row": lambda x, w: fxprecision.route(x, w, 2, ids=torch.ones(4, 3).int()),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_a_bad_call_names_its_cause(cause):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        BAD_CALLS[cause](randn(4, 32), randn(16, 32))


def test_a_later_schema_is_refused_and_the_first_is_read():
    with pytest.raises(ValueError, match=r"9\.0 in schema 99.*upgrade"):
        decode(json.dumps({"schema": 99, "version": "9.0", "novelty": 1}))
    assert decode('{"role":"grad","version":"0.1.0"}') == Spec(role="grad", fp32_terms=2)


@pytest.mark.parametrize("tokens", [2, 20])
def test_given_ids_fix_the_choice_alone(kernel_on, tokens):
    kernel, device = kernel_on
    x, weight = randn(tokens, 40, device=device), randn(24, 40, scale=0.2, device=device)
    options = {"groups": 4, "top_groups": 2, "scoring": "sigmoid", "renormalize": True}
    own = fxprecision.route(x, weight, 3, kernel=kernel, **options)
    again = fxprecision.route(x, weight, 3, ids=own[1].to(torch.uint8), kernel=kernel, **options)
    assert all(map(torch.equal, own, again))
    given = torch.rand(tokens, 24, device=device).topk(3).indices
    given[0] = -1
    weights, ids = fxprecision.route(x, weight, 3, ids=given, kernel=kernel, **options)
    assert torch.equal(
        ids, torch.cat([routed_in_float64(x, weight, 3, **options)[1][:1], given[1:]])
    )
    assert error(weights, F.normalize(exact(x, weight).sigmoid().gather(1, ids), 1)) < BOUND


def test_group_top():
    logits = torch.tensor([[5.0, 0, 0, 4, 4, 0, 3, 3, 3]])
    options = {"groups": 3, "score_after": True}
    picks = [fxprecision.route(logits, torch.eye(9), 1, group_top=n, **options) for n in (1, 2, 3)]
    assert [ids.item() for _, ids in picks] == [0, 3, 6]


LABELS = torch.arange(4)
PAIRS = {
    "linear": (fxprecision.linear, F.linear),
    "route": (
        lambda x, w: fxprecision.route(x, w, 2)[0],
        lambda x, w: F.linear(x, w).softmax(-1).topk(2)[0],
    ),
    "log_probs": (
        lambda x, w: fxprecision.log_probs(x, w, LABELS),
        lambda x, w: -F.cross_entropy(F.linear(x, w), LABELS, reduction="none"),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_func_grad_is_right_and_other_derivatives_are_right_or_refused(name):
    x, w = randn(4, 32, dtype=FP32, scale=0.2), randn(16, 32, dtype=FP32)

    def first(function, x, w):
        return torch.func.grad(lambda w: function(x, w).square().sum())(w)

    def second(function, x, w):
        x = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(function(x, w).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum() + x.sum(), x)[0]

    ours, theirs = PAIRS[name]
    assert error(first(ours, x, w), first(theirs, x.double(), w.double())) < 2e-5
    with pytest.raises(NotImplementedError, match="forward-mode"), torch.no_grad():
        torch.func.jvp(lambda x: ours(x, w), (x,), (x,))
    if name == "log_probs":
        with pytest.raises(NotImplementedError, match="no second derivative"):
            second(ours, x, w)
    else:
        assert error(second(ours, x, w), second(theirs, x.double(), w.double())) < 2e-5
