"""Every kind of GPU kernel on the shapes and layouts of real models. A fallback is a failure."""

import dataclasses
import random

import pytest
import torch

import fxprecision
from fxprecision.ir.spec import Spec
from fxprecision.ir.steps import BIAS
from fxprecision.kernels import dispatch
from fxprecision.kernels.gpu import choice, cublas, hardware, selfcheck, source, tiles
from fxprecision.kernels.problem import Problem
from fxprecision.ops import label_ops
from tests.kernels.test_kernels import operands, routed_in_float64
from tests.ops.test_gradients import check_gradients, log_probs_in_float64
from tests.support.helpers import BF16, BOUND, FP16, FP32, error, exact, slow

# 49155 and 50257 scaled down. Each keeps its remainder by 256, and so by every tile's width.
VOCABULARIES = (49155 % 256 + 768, 50257 % 256 + 256)
LAYOUTS = {
    "plain": lambda t: t,
    "padded rows": lambda t: torch.cat([t, torch.full_like(t[:, :12], torch.nan)], 1)[
        :, : t.shape[1]
    ],
    "slice": lambda t: torch.cat([torch.full_like(t[:, :1], torch.nan), t], 1)[:, 1:],
    "every other row": lambda t: t.repeat_interleave(2, 0)[::2],
    "transposed": lambda t: t.T.contiguous().T,
}


@pytest.fixture(autouse=True)
def served(monkeypatch):
    monkeypatch.setattr(dispatch, "_kernels", {})
    with dispatch.observed() as calls:
        yield calls
    assert [call for call in calls if not call.kernel.startswith(("Triton", "cuBLAS"))] == []


def loss(x, weight, labels, kernel="triton", **fields):
    spec = Spec(steps=(BIAS,), kernel=kernel, **fields).encode()
    return label_ops.label_loss(x, weight, None, labels, -100, "sum", False, None, spec)


def some_labels(tokens, vocabulary, device):
    labels = torch.randint(vocabulary, (tokens,))
    labels[0], labels[2::3] = vocabulary - 1, -100
    return labels.to(device)


# Each is ours and the same in float64, from x, the weight and labels.
CALLS = {
    "linear": (
        lambda x, w, y, kernel: (fxprecision.linear(x, w, scale=0.5, kernel=kernel),),
        lambda x, w, y: (exact(x, w) / 2,),
    ),
    "route": (
        lambda x, w, y, kernel: fxprecision.route(x, w, 2, kernel=kernel)[:1],
        lambda x, w, y: routed_in_float64(x, w, 2)[:1],
    ),
    "log_probs": (
        lambda x, w, y, kernel: fxprecision.log_probs(x, w, y, entropy=True, kernel=kernel),
        lambda x, w, y: log_probs_in_float64(exact(x, w), y),
    ),
    "loss": (
        lambda x, w, y, kernel: (loss(x, w, y, kernel),),
        lambda x, w, y: (-log_probs_in_float64(exact(x, w), y)[0].sum(),),
    ),
}


def check_call(call, x, weight, kernel, lay_x=lambda t: t, lay_weight=lambda t: t):
    ours, theirs = CALLS[call]
    labels = some_labels(len(x), len(weight), x.device)
    check_gradients(
        lambda x, w: ours(lay_x(x), lay_weight(w), labels, kernel),
        lambda x, w: theirs(x, w, labels),
        [x.requires_grad_(), weight.requires_grad_()],
    )


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
@pytest.mark.parametrize("call", CALLS)
def test_two_shapes_in_a_row_forward_and_backward(triton_device, served, call, seed):
    draw, layouts = random.Random(f"{call} {seed}"), list(LAYOUTS.values())
    lay_weight = layouts[1 + (list(CALLS).index(call) + seed) % 4]
    dtypes = draw.choice([(BF16, BF16), (FP16, FP16), (BF16, FP32)])
    hidden, lay_x = draw.choice([36, 48]), draw.choice(layouts)
    for columns in draw.sample((60, 33) if call == "route" else VOCABULARIES, 2):
        x, weight = operands(draw.choice([1, 3, 17]), columns, hidden, triton_device, *dtypes)
        check_call(call, x, weight, "triton", lay_x, lay_weight)
    assert len(served) >= 6


@pytest.mark.parametrize("layout", ["padded rows", "slice", "transposed", slow("every other row")])
def test_each_family_of_tiles_keeps_no_grid_from_its_check(triton_device, layout):
    x, weight = map(LAYOUTS[layout], operands(3, 259, 132, triton_device))
    problem, gpu = (
        Problem.of("store", Spec(kernel="triton"), x, weight, {}),
        hardware.gpu_of(x.device),
    )
    kinds = {(t.family, t.splits > 1): t for t in tiles.candidates(problem, gpu)}
    kinds["wide"] = tiles.Tile("dot", 64, 128, 64, stages=2)
    kinds["split"] = dataclasses.replace(kinds["wide"], splits=3, span=64)
    for tile in kinds.values():
        kernel = choice.build(problem, tile, gpu)
        selfcheck.check(kernel, x.device)
        for rows in (x, x[1:2]):
            assert error(kernel(rows, weight, {}), exact(rows, weight)) < BOUND
    assert ("fma", False) in kinds


@pytest.mark.parametrize("steps", [10, slow(100)])
def test_steps_of_varying_length_build_and_check_nothing(steps, monkeypatch, triton_device):
    x, weight = operands(150, 35, 16, triton_device)
    calls, draw = ("log_probs", "route", "loss"), random.Random(0)

    def step(call, tokens):
        check_call(call, x[:tokens].clone(), weight, "triton")

    for call in calls:
        step(call, 9)
    warmed = fxprecision.warm_up(len(x))
    assert {kernel.tokens for kernel in warmed} == {1, 2, 4, 8, 16, 32, 64, 128, 256}
    assert {k.tail for k in warmed} == {"store", "route", "stats", "stats_grad", "accumulate"}
    for owner, name in ((choice, "Chooser"), (source, "generate"), (selfcheck, "check")):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"called {name}"))
    for call, tokens in zip(calls, (150, 33, 129), strict=True):
        step(call, tokens)
    for call in draw.choices(
        calls, (8, 1, 1), k=steps - 3
    ):  # the interpreter is slow at the other two
        step(call, draw.randint(1, 70 if call == "log_probs" else 9))
    assert fxprecision.warm_up(len(x)) == warmed


@pytest.mark.parametrize("count", [0, 1.5, None])
def test_warm_up_names_a_bad_count(count):
    with pytest.raises(ValueError, match="max_tokens must be a positive integer"):
        fxprecision.warm_up(count)


@pytest.fixture
def cublas_first(monkeypatch, with_cublas):
    """Make `auto` take the GPU's path, with cuBLAS as the default wherever it is a candidate."""
    monkeypatch.setattr(dispatch, "family", lambda *_: dispatch.TRITON)
    monkeypatch.setattr(tiles, "_cublas_first", lambda _: True)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.usefixtures("cublas_first")
def test_cublas_followed_by_each_tail(monkeypatch, triton_device, served, call):
    monkeypatch.setattr(cublas, "_MOST_LOGITS", 1)  # log-probs go in chunks of 128 tokens
    tokens = 130 if call == "log_probs" else 7
    check_call(call, *operands(tokens, 19, 36, triton_device), "auto")
    assert served[0].kernel == "cuBLAS, then Triton"
    added = {call.kernel for call in served if call.tail == "accumulate"}
    assert added == ({"cuBLAS"} if call in ("log_probs", "loss") else set())


@pytest.mark.usefixtures("cublas_first")
def test_cublas_gives_way_where_it_misses_its_bound(monkeypatch, triton_device, served):
    mm = torch.mm
    monkeypatch.setattr(
        torch, "mm", lambda *a, **k: mm(*a, **k).mul_(1 + 1e-5 * ("out_dtype" in k))
    )
    x, weight = operands(5, 19, 36, triton_device)
    for role in ("lm_head", "router"):
        got = dispatch.run("store", Spec(role=role).encode(), x, weight)
    assert [call.kernel.split(",")[0] for call in served] == ["cuBLAS", "Triton"]
    assert error(got, exact(x, weight)) < BOUND
