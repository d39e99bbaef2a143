"""The kernels against float64. Triton's run on the GPU if there is one, else interpreted."""

import random

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from fxprecision.ir.spec import Routing, Spec
from fxprecision.ir.steps import BIAS, Step
from fxprecision.kernels.gpu import choice, hardware, launch, source, tiles
from fxprecision.kernels.problem import Problem
from tests.support.helpers import BF16, BOUND, FP16, FP32, error, exact, randn

PAIRS = [(BF16, BF16), (FP16, FP16), (BF16, FP32), (FP32, BF16), (FP16, FP32), (FP32, FP32)]
INF, NAN = float("inf"), float("nan")


def corrected():
    return pytest.importorskip("fxprecision.kernels.gpu.interpreter").corrected()


def operands(m, n, k, device, x_dtype=BF16, w_dtype=BF16):
    x = randn(m, k, dtype=x_dtype, device=device)
    return x, randn(n, k, dtype=w_dtype, scale=k**-0.5, device=device)


@pytest.mark.parametrize("dtypes", [*PAIRS, (BF16, FP16)], ids=str)
def test_linear_on_seeded_random_shapes(kernel_on, dtypes):
    kernel, device = kernel_on
    shapes = random.Random(str(dtypes))
    for m in (shapes.randint(1, 4), shapes.randint(5, 23), shapes.randint(24, 140)):
        x, weight = operands(m, shapes.randint(2, 70), shapes.randint(1, 300), device, *dtypes)
        bias = randn(len(weight), device=device)
        got = fxprecision.linear(x, weight, bias, kernel=kernel)
        assert got.dtype == FP32
        assert error(got, exact(x, weight, bias)) < BOUND


@pytest.mark.parametrize(
    "shape", [(48, 64, 100), (600, 576, 700), (301, 1000, 2100), (13, 770, 1030)]
)
def test_the_cpu_kernel_across_its_blocks(shape):
    for dtypes in PAIRS[:3]:
        x, weight = operands(*shape, "cpu", *dtypes)
        bias = randn(len(weight))
        got = fxprecision.linear(x, weight, bias, scale=0.5)
        assert error(got, exact(x, weight, bias) / 2) < BOUND
        for left, right in ((x.T.contiguous().T, weight), (x, weight.T.contiguous().T)):
            assert error(fxprecision.linear(left, right), exact(x, weight)) < BOUND


@pytest.mark.parametrize("tokens", [9, 16, 17, 48, 190])
def test_the_cpu_kernel_on_a_head_at_a_decode_batch(tokens):
    x, weight, bias = randn(tokens, 1200)[:, 8:584], randn(4099, 640)[:, :576], randn(4099)
    x[1, 5] = torch.nan
    got, want = fxprecision.linear(x, weight, bias, scale=0.5), exact(x, weight, bias) * 0.5
    assert torch.equal(got.isnan(), want.isnan())
    assert error(got.nan_to_num(), want.nan_to_num()) < BOUND


@pytest.mark.parametrize("w_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("tokens", [3, 19, 70])
@pytest.mark.usefixtures("with_cublas")
def test_every_candidate_tile(triton_device, tokens, w_dtype):
    x, weight = operands(tokens, 12, 2880, triton_device, BF16, w_dtype)
    problem = Problem.of("store", Spec(), x, weight, {})
    gpu = hardware.gpu_of(x.device)
    kinds = {
        (t.family, t.splits > 1, t.weight_first, t.m > 1): t for t in tiles.candidates(problem, gpu)
    }
    kinds["tiled"] = tiles.Tile("dot", 64, 16, 64, stages=2)
    if w_dtype == BF16 and gpu.generation() == 90:
        kinds["TMA"] = tiles.Tile("dot", 64, 16, 64, stages=2, tma=True)
    for tile in kinds.values():
        assert error(choice.build(problem, tile, gpu)(x, weight, {}), exact(x, weight)) < BOUND
    assert any(tile.splits > 1 for tile in kinds.values())
    assert any(tile.family == "fma" for tile in kinds.values()) == (tokens < 70)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 100.0])
def test_softcap_meets_the_bound_near_zero_and_when_saturated(kernel_on, scale):
    kernel, device = kernel_on
    x, weight = operands(9, 67, 64, device)
    got = fxprecision.linear(x, weight, scale=scale, softcap=30.0, kernel=kernel)
    assert error(got, 30 * torch.tanh(exact(x, weight) * scale / 30)) < 3e-7


def test_a_scale_held_in_a_tensor_is_read_at_each_call():
    (x, weight), scale = operands(2, 5, 40, "cpu"), torch.tensor(1.0)
    first = fxprecision.linear(x, weight, scale=scale)
    assert torch.equal(fxprecision.linear(x, weight, scale=scale.mul_(2)), first * 2)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_narrow_result_is_rounded_to_nearest(kernel_on, dtype):
    kernel, device = kernel_on
    x, weight = operands(6, 37, 64, device)
    got = fxprecision.linear(x, weight, out_dtype=dtype, kernel=kernel)
    assert torch.equal(got, fxprecision.linear(x, weight, kernel=kernel).to(dtype))


@pytest.mark.parametrize("tokens", [2, 30])
def test_inf_and_nan_survive_the_split_of_an_fp32_weight(kernel_on, tokens):
    kernel, device = kernel_on
    x, weight = torch.ones(tokens, 40, dtype=BF16), torch.full((36, 40), 0.5)
    weight[1, 3], weight[2, 3], weight[3, 3], x[1, 5] = INF, -INF, NAN, INF
    weight.view(torch.int32)[4, 0] = 0x7F800001  # a NaN whose top half reads as infinity
    got = fxprecision.linear(x.to(device), weight.to(device), kernel=kernel).cpu()
    torch.testing.assert_close(got.double(), exact(x, weight), equal_nan=True)


def test_any_layout(kernel_on):
    kernel, device = kernel_on
    x, weight = operands(14, 22, 100, device)
    layouts = [
        (x[::2, ::2], weight[::2, ::2]),
        (x.T.contiguous().T, weight.T.contiguous().T),
        (x[:1].expand(5, -1), weight),
        (x.view(2, 7, 100)[:, 1:], weight[1:]),
        (x[:, 1:], weight[:, 1:]),
        (x[0], weight),
    ]
    for left, right in layouts:
        bias = randn(2 * len(right), device=device)[::2]
        got = fxprecision.linear(left, right, bias, kernel=kernel)
        assert error(got, exact(left, right, bias)) < BOUND
    assert fxprecision.linear(x[:0], weight, kernel=kernel).shape == (0, 22)
    assert not fxprecision.linear(x[:, :0], weight[:, :0], kernel=kernel).any()


def routed_in_float64(
    x,
    weight,
    top_k,
    *,
    bias=None,
    scoring="softmax",
    score_after=False,
    selection_bias=None,
    groups=1,
    top_groups=1,
    renormalize=False,
    scale=1.0,
):
    score = {
        "softmax": lambda t: t.softmax(-1),
        "sigmoid": torch.sigmoid,
        "sqrt_softplus": lambda t: F.softplus(t).sqrt(),
    }[scoring]
    scores = exact(x, weight, bias)
    scores = scores if score_after else score(scores)
    choice = scores if selection_bias is None else scores + selection_bias
    if groups > 1:
        grouped = choice.unflatten(-1, (groups, -1))
        sums = grouped.topk(2).values.sum(-1)
        shut = sums < sums.topk(top_groups).values[:, -1:]
        choice = grouped.masked_fill(shut[..., None], -INF).flatten(1)
    ids = choice.topk(top_k).indices
    weights = score(scores.gather(1, ids)) if score_after else scores.gather(1, ids)
    return scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights), ids


FORMS = {
    "softmax": (8, 2, {"renormalize": True}),
    "after": (30, 4, {"score_after": True, "bias": True}),
    "sigmoid-after": (13, 1, {"score_after": True, "scoring": "sigmoid", "selection_bias": True}),
    "sqrt-softplus": (70, 6, {"scoring": "sqrt_softplus", "selection_bias": True, "scale": 1.5}),
    "groups": (64, 8, {"scoring": "sigmoid", "selection_bias": True, "groups": 8, "top_groups": 4}),
    "odd-groups": (60, 5, {"groups": 3, "top_groups": 2, "renormalize": True, "scale": 2.5}),
}


@pytest.mark.parametrize(
    ("tokens", "hidden", "w_dtype"),
    [(2, 2880, FP32), (3, 50, BF16), (19, 96, BF16), (6, 1100, FP32)],
    ids=str,
)
@pytest.mark.parametrize("form", FORMS)
def test_route(kernel_on, form, tokens, hidden, w_dtype):
    kernel, device = kernel_on
    experts, top_k, options = FORMS[form]
    x, weight = operands(tokens, experts, hidden, device, BF16, w_dtype)
    biases = {
        k: randn(experts, dtype=FP32, scale=0.1, device=device) for k in options if "bias" in k
    }
    options = {**options, **biases}
    weights, ids = fxprecision.route(x, weight, top_k, kernel=kernel, **options)
    want_weights, want_ids = routed_in_float64(x, weight, top_k, **options)
    assert torch.equal(ids, want_ids)
    assert error(weights, want_weights) < BOUND


@pytest.mark.parametrize("tokens", [1, 20])
def test_ties_go_to_the_lowest_id_and_nan_ranks_first(kernel_on, tokens):
    kernel, device = kernel_on
    x, weight = (torch.zeros(n, 32, dtype=BF16, device=device) for n in (tokens, 12))

    def ids(logits, top_k, **options):
        bias = torch.tensor(logits, device=device)
        found = fxprecision.route(
            x, weight, top_k, bias=bias, score_after=True, kernel=kernel, **options
        )
        return found[1].unique(dim=0).tolist()

    assert ids([0.0, -0.0] * 6, 3) == [[0, 1, 2]]
    assert ids([-INF] * 12, 3) == [[0, 1, 2]]
    assert ids([1, 5, INF, -INF, NAN, 5, -NAN, 0, 0, 0, -1, -2], 6) == [[4, 6, 2, 1, 5, 0]]
    assert ids([0.0] * 3 + [1.0] * 9, 4, groups=4, top_groups=2) == [[3, 4, 5, 6]]
    assert ids([9.0] * 11 + [NAN], 2, groups=4, top_groups=1) == [[11, 9]]


def test_roundings_masking_with_zero_and_kept_logits_agree_with_the_reference(kernel_on):
    kernel, device = kernel_on
    x, weight = operands(7, 24, 130, device, FP32, FP32)
    final = (Step("normalize_clamped", 1e-9), Step("add", 1.0))
    form = Routing(3, (Step("softmax"),), None, final, 4, 2, 1, 0.0, "bfloat16")
    steps = (BIAS, Step("cast", "float16"), Step("mul", 2.0))
    spec = Spec(("bfloat16",), ("float16",), steps=steps, routing=form, kernel=kernel)
    weights, ids, logits = torch.ops.fxprecision.route(x, weight, None, None, spec.encode())
    assert torch.equal(logits, exact(x.bfloat16(), weight.half()).half().float() * 2)
    grouped = logits.softmax(-1).view(7, 4, 6)
    shut = grouped.amax(-1) < grouped.amax(-1).topk(2).values[:, 1:]
    top = grouped.masked_fill(shut[..., None], 0).flatten(1).topk(3)
    assert torch.equal(ids, top.indices)
    assert torch.equal(weights, (top.values / top.values.sum(-1, keepdim=True) + 1).bfloat16())


@pytest.mark.parametrize("w_dtype", [BF16, FP32], ids=str)
def test_batch_invariance_bit_for_bit(kernel_on, w_dtype):
    kernel, device = kernel_on
    x, weight = operands(
        1024 if kernel != "triton" or device == "cuda" else 40, 40, 456, device, BF16, w_dtype
    )
    options = {"batch_invariant": True, "kernel": kernel}

    def last_row(rows):
        logits = fxprecision.linear(rows, weight, softcap=3.0, **options)
        return [
            t[-1]
            for t in (logits, *fxprecision.route(rows, weight, 4, renormalize=True, **options))
        ]

    alone = last_row(x[-1:])
    for batch in (2, 17, len(x)):
        assert all(map(torch.equal, last_row(x[-batch:]), alone))


@pytest.mark.parametrize("w_dtype", [BF16, FP32], ids=str)
def test_invariant_tiles_for_every_token_count_give_the_same_bits(triton_device, w_dtype):
    x, weight = operands(33, 40, 700, triton_device, BF16, w_dtype)
    gpu, found = hardware.gpu_of(x.device), {}
    for tokens in (1, 64, 16384):
        problem = Problem.of(
            "store", Spec(batch_invariant=True), x[:1].expand(tokens, -1), weight, {}
        )
        for tile in tiles.candidates(problem, gpu)[:2]:
            found[tile] = choice.build(problem, tile, gpu)(x, weight, {})
    assert {tile.splits > 1 for tile in found} == {True, False}
    assert all(torch.equal(result, next(iter(found.values()))) for result in found.values())


def test_offsets_are_64_bit_for_16384_by_151936_logits(triton_device):
    """Run the last program of that launch, with the output placed so that only its tile exists."""
    m, n = 16384, 151936
    x, weight = (
        t.expand(size, -1)
        for t, size in zip(operands(1, 1, 16, triton_device), (m, n), strict=True)
    )
    problem = Problem.of("store", Spec(), x, weight, {})
    tile = tiles.Tile("dot", 128, 128, 64, warps=8)
    first_row = m - tile.m
    assert first_row * n > 2**31
    text = source.generate(problem, tile, hardware.INTERPRETER).replace(
        "loops.place(M, N, 128, 128)", f"tl.program_id(0) + {first_row}, {n - tile.n}"
    )
    text = text.replace("OUT + rows * N", f"OUT + (rows * N - {first_row * n})")
    out = torch.zeros(tile.m, n, device=triton_device)
    with corrected():
        launch.load(text).gemm[(1,)](x, weight, out, m, n, 16, 0, 1, 0, 1, num_warps=tile.warps)
    assert error(out[:, -tile.n :], exact(x[: tile.m], weight[: tile.n])) < BOUND
    assert not out[:, : -tile.n].any()


def test_the_interpreter_corrections(triton_device):
    """A bf16 `dot` is right, and fp32 to bf16 rounds to nearest even, as on a GPU."""
    text = """
import triton
import triton.language as tl

@triton.jit
def probe(A, V, OUT, ROUNDED):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(OUT + at, tl.dot(tl.load(A + at), tl.load(A + at)))
    tl.store(ROUNDED + at, tl.load(V + at).to(tl.bfloat16))
"""
    a, values = randn(16, 16, device=triton_device), randn(16, 16, dtype=FP32, device=triton_device)
    values[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])
    out, rounded = torch.empty_like(values), torch.empty_like(a)
    with corrected():
        launch.load(text).probe[(1,)](a, values, out, rounded)
    assert error(out, a.double() @ a.double()) < BOUND
    assert torch.equal(rounded, values.bfloat16())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, w: fxprecision.linear(x, w[:, :3]), r"\[\.\.\., K\]"),
        (lambda x, w: fxprecision.linear(x, w, w[0, :3]), "bias of shape"),
        (lambda x, w: fxprecision.linear(x, w.to(torch.int8)), "int8"),
        (lambda x, w: fxprecision.linear(x, w, kernel="trition"), "did you mean 'triton'"),
        (lambda x, w: fxprecision.linear(x, w, out_dtype=torch.int32), "out_dtype"),
        (lambda x, w: fxprecision.linear(x, w, softcap=0), "softcap"),
        (lambda x, w: fxprecision.linear([1.0], w), "x must be a tensor"),
        (lambda x, w: fxprecision.route(x, w, 9), "top_k must be from 1 to the 8"),
        (lambda x, w: fxprecision.route(x, w, 2, groups=3), "groups must divide"),
        (lambda x, w: fxprecision.route(x, w, 3, groups=4), "hold only 2"),
        (lambda x, w: fxprecision.route(x, w, 2, scoring="sigmod"), "did you mean 'sigmoid'"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(*operands(2, 8, 16, "cpu"))
