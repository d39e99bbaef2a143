"""The body's kernels at the sizes of real layers: as cases to build, and as contests to time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contests import OURS, Contest, relative_error
from benchmarks.shapes import Model
from fxprecision.binding import body_mode
from fxprecision.kernels.body.pages import Pages
from fxprecision.kernels.gpu.hardware import Gpu
from fxprecision.kernels.gpu.launch import Launch

TOKENS, KEYS, TORCH = (1, 64, 4096), 4096, "torch, bf16"
_BF16 = torch.bfloat16


class Layer(NamedTuple):
    name: str
    hidden: int
    heads: int
    key_heads: int
    depth: int
    experts: int
    top_k: int
    expert_width: int
    turned: bool = False  # whether its experts are stored as [K, N]


LAYERS = (
    Layer("granite-3.1-1b", 1024, 16, 8, 64, 32, 8, 512),
    Layer("qwen3-30b", 2048, 32, 4, 128, 128, 8, 768),
    Layer("gpt-oss-20b", 2880, 64, 8, 64, 32, 4, 2880, turned=True),
    Layer("heads-of-96", 3072, 32, 32, 96, 16, 2, 8192),
    Layer("qwen3-next", 2048, 16, 2, 256, 512, 10, 512),
)


class Case(NamedTuple):
    """One call of a method of `kernels.body.reference.Reference`."""

    name: str
    kernel: str
    arguments: tuple[Any, ...]


def _cases_of(layer: Layer, m: int, dtype: torch.dtype) -> Iterator[Case]:
    def empty(*shape: int, of: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=of, device="meta")

    weight = _experts(layer, empty).mT
    x, ends = empty(m * layer.top_k, layer.hidden), empty(layer.experts, of=torch.int32)
    yield Case("grouped", "grouped", (x, weight, ends, dtype))
    yield Case("bmm", "grouped", (empty(m * layer.experts, layer.hidden), weight, None, dtype))
    q = empty(1, m, layer.heads, layer.depth).transpose(1, 2)
    k = empty(1, layer.key_heads, KEYS, layer.depth)
    masks: dict[str, Tensor | bool] = {"causal": True}
    for label, kind in (("packed", torch.int32), ("masked", torch.bool), ("biased", dtype)):
        width = 2 if label == "packed" else KEYS
        masks[label] = empty(m, width, of=kind).expand(1, layer.heads, -1, -1)
    stats, into = empty(1, layer.heads, m, of=torch.float32), (q, k, k)
    for label, mask in masks.items():
        yield Case(f"attention-{label}", "attention", (q, k, k, mask, 0.1, q, stats))
        if m > 1:
            operands = (q, k, k, mask, 0.1, q, stats, q, into)
            yield Case(f"attention-{label}-backward", "attention_grad", operands)
    blocks = empty(1000, 16, layer.key_heads, layer.depth)
    whole, flat = functools.partial(empty, of=torch.int32), q[0].transpose(0, 1)
    tables = whole(64, KEYS // 16), empty(m, of=torch.int64), whole(65)
    pages = Pages(blocks, blocks, *tables, KEYS, m <= 64)
    new = empty(m, layer.key_heads, layer.depth)
    yield Case(
        "attention-paged", "paged_attention", (flat, new, new, whole(m, 2), 0, pages, 0.1, flat)
    )
    values = empty(layer.heads, KEYS, layer.depth).mT
    yield Case("ordered", "ordered", (empty(layer.heads, m, KEYS), values, dtype))
    yield Case("softmax", "softmax", (empty(layer.heads * m, KEYS), False, dtype))
    yield Case("mean", "sum", (empty(m, layer.hidden, 1, of=torch.float32), layer.hidden, dtype))
    yield Case("sum-of-experts", "sum", (empty(m, layer.top_k, layer.hidden), 1, dtype))
    factor = empty(layer.hidden, of=torch.float32)
    yield Case("layer-norm", "norm", (empty(m, layer.hidden), factor, factor, 1e-5, True))


def cases() -> Iterator[Case]:
    for layer, m in itertools.product(LAYERS, TOKENS):
        for label, dtype in (("bf16", _BF16), ("fp32", torch.float32)):
            for case in _cases_of(layer, m, dtype):
                yield case._replace(name=f"body/{layer.name}/{case.name}/{label}/M={m}")


def launches(case: Case, gpu: Gpu) -> list[Launch]:
    from fxprecision.kernels.gpu.body.launches import TritonKernels

    kernels, found = TritonKernels(gpu), list[Launch]()
    kernels.start = found.append  # type: ignore[method-assign, assignment]
    getattr(kernels, case.kernel)(*case.arguments)
    return found


def _experts(layer: Layer, make: Callable[..., Tensor]) -> Tensor:
    """Return the experts' first weight as [experts, K, N], laid out as the model stores it."""
    if layer.turned:
        return make(layer.experts, layer.hidden, 2 * layer.expert_width)
    return make(layer.experts, 2 * layer.expert_width, layer.hidden).mT


def _work(layer: Layer, m: int, keys: int, device: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, function and operands of each kind of work in a layer."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=_BF16)

    yield "linear", F.linear, (normal(m, layer.hidden), normal(layer.hidden, layer.hidden))
    chosen = torch.rand(m, layer.experts, device=device).topk(layer.top_k).indices
    ends = chosen.flatten().bincount(minlength=layer.experts).cumsum(0).int()
    rows = normal(m * layer.top_k, layer.hidden)
    yield "grouped GEMM", torch._grouped_mm, (rows, _experts(layer, normal), ends)
    batch, queries = (m, 1) if m < keys else (1, m)  # decoding for a batch, or one prefill
    q = normal(batch, layer.heads, queries, layer.depth)
    k, v = (normal(batch, layer.key_heads, keys, layer.depth) for _ in range(2))
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    yield "attention", functools.partial(attend, is_causal=queries > 1), (q, k, v)
    if queries > 1:
        window = torch.ones(m, m, dtype=torch.bool, device=device).tril().triu(-m // 4)
        yield "attention, sliding window", attend, (q, k, v, window)
    yield "mean", functools.partial(torch.mean, dim=-1), (normal(m, layer.hidden).float(),)


def contests(layer: Layer, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    """Each kernel as `bitwise` calls it, against cuBLAS or torch's own."""
    model = Model(layer.name, layer.hidden, 0, layer.experts, layer.top_k)
    for m in tokens:
        for name, function, operands in _work(layer, m, max(tokens), device):
            ours = functools.partial(body_mode.under, "auto", function, operands, {})
            runs: Any = {OURS: ours, TORCH: functools.partial(function, *operands)}
            want = body_mode.under("torch", function, operands, {}).double()
            error = functools.partial(relative_error, want=want)
            yield Contest(f"body: {name}", model, m, "bf16", runs, error)
