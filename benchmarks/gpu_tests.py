"""The tests that the GPU check runs first. They need no pytest, which a bare machine may lack."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fxprecision
from benchmarks.contests import head_loss, relative_error
from benchmarks.shapes import Model, Router, logits_of
from fxprecision.backend import backend
from fxprecision.binding import body_mode
from fxprecision.kernels import dispatch, timing

BOUND = 2e-6
_ROUTER = Model("test", 2880, 0, 96, 6, "sigmoid", selection_bias=True, groups=4, top_groups=2)


def _operands(m: int, n: int, k: int, dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    x = torch.randn(m, k, device=device).bfloat16()
    return x, (torch.randn(n, k, device=device) * k**-0.5).to(dtype)


def long_sums_keep_fp32_accuracy(device: str) -> None:
    for m, dtype in itertools.product((1, 17, 300), (torch.bfloat16, torch.float32)):
        x, weight = (t.abs() for t in _operands(m, 130, 7168, dtype, device))  # truncation adds up
        got = fxprecision.linear(x, weight)
        assert relative_error(got, logits_of(x, weight, None, "float64")) < BOUND, (m, dtype)


def a_compiled_router_matches_float64(device: str) -> None:
    router = Router(_ROUTER, torch.float32, device)
    compiled: Any = torch.compile(router, backend=backend, options={"mode": "reduce-overhead"})
    for m in (1, 40, 40, 40):
        x = torch.randn(m, _ROUTER.hidden, device=device).bfloat16()
        router.weight.data.neg_()
        (weights, ids), (want, want_ids) = compiled(x), router(x, "float64")
        assert torch.equal(ids.sort().values, want_ids.sort().values)
        assert relative_error(weights.sort().values, want.sort().values) < BOUND
    fxprecision.verify(compiled, (x,))


def a_token_has_the_same_bits_in_any_batch(device: str) -> None:
    for dtype in (torch.bfloat16, torch.float32):
        x, weight = _operands(4096, 96, 1000, dtype, device)
        results = [
            (
                fxprecision.linear(x[:m], weight, softcap=3.0, batch_invariant=True)[0],
                fxprecision.route(x[:m], weight, 4, batch_invariant=True)[0][0],
            )
            for m in (1, 17, 4096)
        ]
        assert all(torch.equal(a, b) for r in results for a, b in zip(r, results[0], strict=True))


def log_probs_and_their_gradients_match_float64(device: str) -> None:
    x, weight = (t.requires_grad_() for t in _operands(70, 5001, 256, torch.float32, device))
    labels = torch.randint(5001, (70,), device=device)
    wide = weight.detach().double().requires_grad_()
    with torch.enable_grad():
        got = fxprecision.log_probs(x, weight, labels)
        want = (x.detach().double() @ wide.T).log_softmax(-1).gather(1, labels[:, None])[:, 0]
        torch.autograd.backward([got.sum(), want.sum()])
    assert weight.grad is not None and wide.grad is not None
    assert relative_error(got, want) < BOUND
    assert relative_error(weight.grad, wide.grad) < 2e-5


def a_scalar_loss_skips_ignored_tokens(device: str) -> None:
    x, weight = (t.requires_grad_() for t in _operands(600, 1001, 256, torch.bfloat16, device))
    labels = torch.randint(1001, (600,), device=device)
    labels[torch.arange(600, device=device) % 3 > 0] = -100
    wide = [t.detach().double().requires_grad_() for t in (x, weight)]
    with torch.enable_grad():
        got = torch.compile(head_loss, backend=backend)(x, weight, labels)
        want = F.cross_entropy(wide[0] @ wide[1].T, labels, reduction="sum")
        pairs = zip(*map(torch.autograd.grad, (got, want), ((x, weight), wide)), strict=True)
    assert abs(got / want - 1) < BOUND
    assert all(relative_error(ours, exact) < 2e-3 for ours, exact in pairs)


def the_body_gives_one_rows_bits_in_every_form(device: str) -> None:
    def ours(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return body_mode.under("auto", function, args, kwargs)

    x, weight = _operands(600, 512, 1024, torch.bfloat16, device)
    ends = torch.tensor([1, 600], dtype=torch.int32, device=device)
    want = ours(F.linear, x, weight)
    assert torch.equal(ours(F.linear, x[:1], weight), want[:1])
    assert torch.equal(ours(torch._grouped_mm, x, torch.stack([weight] * 2).mT, ends), want)
    assert torch.equal(ours(torch.bmm, torch.stack([weight] * 2), x[:2, :, None])[..., 0], want[:2])


def attention_sees_neither_padding_nor_the_cache(device: str) -> None:
    def written_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return (q @ k.mT / 8).masked_fill(~mask, -torch.inf).softmax(-1) @ v

    def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, None if mask.all() else mask)

    window = torch.ones(400, 400, dtype=torch.bool, device=device).tril().triu(-149)
    for depth, attend in itertools.product((64, 128), (written_out, fused)):
        q, k, v = torch.randn(3, 1, 4, 400, depth, device=device).bfloat16()
        want = body_mode.under("auto", attend, (q, k, v, window), {})
        assert relative_error(want, attend(q.double(), k.double(), v.double(), window)) < 1e-2
        for last in (20, 333):
            kept = slice(max(0, last - 149), last + 1)
            step = (q[:, :, last, None], k[:, :, kept], v[:, :, kept], window[None, last, kept])
            assert torch.equal(body_mode.under("auto", attend, step, {}), want[:, :, last, None])


def a_long_gemm_matches_float64(device: str) -> None:
    """On sm_90 this one loads through TMA."""
    x, weight = _operands(4001, 8200, 1040, torch.bfloat16, device)
    got = fxprecision.linear(x, weight)[-64:]
    assert relative_error(got, logits_of(x[-64:], weight, None, "float64")) < BOUND


def a_cuda_graph_reads_new_values(device: str) -> None:
    x, weight = _operands(16, 128, 4096, torch.bfloat16, device)
    results: list[Tensor] = []
    graph = timing.capture(lambda: results.append(fxprecision.linear(x, weight)))
    weight.neg_()
    graph.replay()
    assert torch.equal(results[1], -results[0])


def logits_past_2_to_the_31_are_written(device: str) -> None:
    x, weight = _operands(16384, 151936, 64, torch.bfloat16, device)
    got = fxprecision.linear(x, weight)[-4:]
    assert relative_error(got, logits_of(x[-4:], weight, None, "float64")) < BOUND


_CAPTURE = """
import torch, fxprecision
x, weight = (torch.ones(n, 256, dtype=torch.bfloat16, device="cuda") for n in (4, 32))
x.float() @ weight.float().T  # cuBLAS, too, must start outside a capture
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = fxprecision.linear(x, weight)
graph.replay()
assert out.eq(256).all()
"""


def a_first_use_during_capture_is_right_and_warns(device: str) -> None:
    """In a process of its own, since a failed capture leaves CUDA unusable."""
    done = subprocess.run([sys.executable, "-c", _CAPTURE], capture_output=True, text=True)
    assert done.returncode == 0 and "graph capture" in done.stderr, done.stderr[-500:]


ANY_DEVICE = (
    long_sums_keep_fp32_accuracy,
    a_compiled_router_matches_float64,
    a_token_has_the_same_bits_in_any_batch,
    log_probs_and_their_gradients_match_float64,
    a_scalar_loss_skips_ignored_tokens,
    the_body_gives_one_rows_bits_in_every_form,
    attention_sees_neither_padding_nor_the_cache,
)
CUDA_ONLY = (
    a_long_gemm_matches_float64,
    a_cuda_graph_reads_new_values,
    logits_past_2_to_the_31_are_written,
)


def run(test: Callable[[str], None], device: str) -> None:
    """A kernel that falls back to torch ops fails the test, also if it warned long before."""
    torch.manual_seed(0)
    with dispatch.observed() as served, torch.no_grad():
        test(device)
    fallbacks = {call.fallback for call in served if call.fallback}
    assert not fallbacks, f"fell back to torch ops: {'; '.join(fallbacks)}"
