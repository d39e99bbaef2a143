"""What is timed against what. A contest is one piece of work, done in every rival way."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fxprecision
from benchmarks import rivals as others
from benchmarks.shapes import Head, Model, Router, logits_of, random_weight
from benchmarks.tiny_moe import TinyMoE
from fxprecision.backend import backend  # not by name: the package need not be installed
from fxprecision.kernels.timing import Run

OURS, INVARIANT = "fxprecision", "fxprecision, batch-invariant"
NARROW = "fxprecision, bf16 gradients"
LOSS, HALF_IGNORED, PER_TOKEN = "loss", "loss, half ignored", "log-probs and backward"
WEIGHTS = {"bf16": torch.bfloat16, "fp32": torch.float32}
_CHECKED = 64  # rows compared with float64


@dataclass
class Contest:
    work: str
    model: Model
    tokens: int
    weight: str
    runs: dict[str, Run]
    error: Callable[[Any], float] | None = None  # of a run's result, against float64
    bytes: int = 0  # the least that must move
    flops: int = 0
    capturable: bool = True  # under a CUDA graph
    read: Run | None = None  # reads the weight once; a shared CPU's bandwidth drifts within a run


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got[: len(want)].double() - want).norm() / want.norm())


def _hidden(model: Model, tokens: int, device: str) -> Tensor:
    return torch.randn(tokens, model.hidden, device=device).bfloat16()


def _site_rivals(site: torch.nn.Module, with_out_dtype: bool) -> dict[str, Callable[..., Any]]:
    stock, partial = torch.compile(site), functools.partial
    rivals: dict[str, Callable[..., Any]] = {
        OURS: partial(torch.compile(site, backend=backend), form="upcast"),
        INVARIANT: partial(
            torch.compile(site, backend=backend, options={"policy": "reproducible"}), form="upcast"
        ),
        "upcast, eager": partial(site, form="upcast"),
        "upcast, Inductor": partial(stock, form="upcast"),
        "bf16, eager": partial(site, form="bf16"),
        "bf16, Inductor": partial(stock, form="bf16"),
    }
    return rivals | ({"mm(out_dtype=)": partial(site, form="out_dtype")} if with_out_dtype else {})


def _on(rivals: Mapping[str, Callable[..., Any]], *inputs: Any) -> dict[str, Run]:
    return {name: functools.partial(rival, *inputs) for name, rival in rivals.items()}


def _routing_error(router: Router, x: Tensor, result: tuple[Tensor, Tensor]) -> float:
    """The error of the top-k weights, laid out by expert, so that a wrong expert counts."""

    def dense(weights: Tensor, ids: Tensor) -> Tensor:
        zeros = x.new_zeros((len(x), router.model.experts), dtype=torch.float64)
        return zeros.scatter(1, ids[: len(x)], weights[: len(x)].double())

    return relative_error(dense(*result), dense(*router(x, "float64")))


def routers(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    for label, dtype in WEIGHTS.items() if model.experts else ():
        router = Router(model, dtype, device)
        rivals = _site_rivals(router, device == "cuda" and label == "bf16")
        for m in tokens:
            x = _hidden(model, m, device)
            error = functools.partial(_routing_error, router, x[:_CHECKED])
            sizes = (router.weight.nbytes + x.nbytes, 2 * m * router.weight.numel())
            runs = _on(rivals, x)
            if device == "cuda" and label == "bf16":
                runs[others.FUSED_TOP_K] = others.cublas_then_top_k(router, x)
            yield Contest("router", model, m, label, runs, error, *sizes)


def router_gemms(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    for label, dtype in WEIGHTS.items() if model.experts else ():
        weight = random_weight(model.experts, model.hidden, dtype, device)
        gates = others.vllms_gate(weight) if device == "cuda" else {}
        for m in tokens:
            x, partial = _hidden(model, m, device), functools.partial
            runs: dict[str, Run] = {
                OURS: partial(fxprecision.linear, x, weight),
                INVARIANT: partial(fxprecision.linear, x, weight, batch_invariant=True),
                "fp32 F.linear": partial(F.linear, x.float(), weight.float()),
                "bf16, eager": partial(F.linear, x, weight.bfloat16()),
                **_on(gates, x),
            }
            if device == "cuda" and label == "bf16":
                runs["mm(out_dtype=)"] = partial(logits_of, x, weight, None, "out_dtype")
            error = partial(relative_error, want=logits_of(x[:_CHECKED], weight, None, "float64"))
            sizes = (weight.nbytes + x.nbytes + 4 * m * model.experts, 2 * m * weight.numel())
            yield Contest("router GEMM", model, m, label, runs, error, *sizes)


def heads(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    head = Head(model, device)
    rivals, weight = _site_rivals(head, device == "cuda"), head.lm_head.weight
    for m in tokens:
        x = _hidden(model, m, device)
        error = functools.partial(relative_error, want=head(x[:4], "float64"))
        sizes = (weight.nbytes + x.nbytes + 4 * m * model.vocabulary, 2 * m * weight.numel())
        read = weight.detach().view(torch.float32).sum if device == "cpu" else None
        yield Contest("head", model, m, "bf16", _on(rivals, x), error, *sizes, read=read)


def _with_backward(forward: Callable[..., Tensor], *inputs: Tensor, seed: Any = None) -> Any:
    with torch.enable_grad():
        return torch.autograd.grad(forward(*inputs), inputs[:2], seed)


def _upcast_loss(x: Tensor, weight: Tensor, labels: Tensor, form: str) -> Tensor:
    logits = logits_of(x, weight, None, form)
    return F.cross_entropy(logits if form == "float64" else logits.float(), labels, reduction="sum")


def _loss_rivals(device: str) -> dict[str, Callable[..., Tensor]]:
    """Other people's losses, each from x, weight and labels."""
    stock = torch.compile(_upcast_loss, dynamic=False)
    rivals: dict[str, Callable[..., Tensor]] = {
        "upcast, Inductor": functools.partial(stock, form="upcast"),
        "bf16, Inductor": functools.partial(stock, form="bf16"),
    }
    if fused := getattr(F, "linear_cross_entropy", None):
        rivals["F.linear_cross_entropy"] = functools.partial(fused, reduction="sum")
    return rivals | (others.fused_losses() if device == "cuda" else {})


def head_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    with fxprecision.annotate("lm_head"):
        logits = F.linear(x, weight)
    return F.cross_entropy(logits.float(), labels, reduction="sum")


def _our_losses(work: str) -> dict[str, Callable[..., Tensor]]:
    def scalar(grad_dtype: str) -> Callable[..., Tensor]:
        options: Any = {"policy": {"rules": [{"role": "lm_head", "grad_dtype": grad_dtype}]}}
        return torch.compile(head_loss, backend=backend, dynamic=False, options=options)

    def each(grad_dtype: str) -> Callable[..., Tensor]:
        dtype = getattr(torch, grad_dtype)
        return lambda x, w, y: -fxprecision.log_probs(x, w, y, grad_dtype=dtype).sum()

    make = each if work == PER_TOKEN else scalar
    return {OURS: make("float32"), NARROW: make("bfloat16")}


def losses(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    """Forward and backward. The scalar loss is a model's own code under the backend."""
    weight = random_weight(model.vocabulary, model.hidden, torch.bfloat16, device).requires_grad_()
    rivals = _loss_rivals(device)
    for m, work in itertools.product(tokens, (LOSS, HALF_IGNORED, PER_TOKEN)):
        x = _hidden(model, m, device).requires_grad_()
        labels = torch.randint(model.vocabulary, (m,), device=device)
        if work == HALF_IGNORED:
            labels[1::2] = -100
        few = (x[:4].detach().double().requires_grad_(), weight.detach().double().requires_grad_())
        want = _with_backward(functools.partial(_upcast_loss, form="float64"), *few, labels[:4])[0]
        del few
        forms = _our_losses(work) | rivals
        steps = {name: functools.partial(_with_backward, form) for name, form in forms.items()}
        error = functools.partial(lambda grads, want: relative_error(grads[0], want), want=want)
        flops = 6 * int((labels >= 0).sum()) * weight.numel()
        yield Contest(work, model, m, "bf16", _on(steps, x, weight, labels), error, 0, flops, False)


def trained_heads(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    weight = random_weight(model.vocabulary, model.hidden, torch.bfloat16, device).requires_grad_()
    forwards: dict[str, Callable[..., Tensor]] = {
        OURS: fxprecision.linear,
        "upcast, eager": functools.partial(logits_of, bias=None, form="upcast"),
    }
    for m in tokens:
        x = _hidden(model, m, device).requires_grad_()
        seed = torch.randn(m, model.vocabulary, device=device)
        steps = {k: functools.partial(_with_backward, v, seed=seed) for k, v in forwards.items()}
        flops = 6 * m * weight.numel()
        yield Contest(
            "head and backward", model, m, "bf16", _on(steps, x, weight), None, 0, flops, False
        )


def decode_step(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    network = TinyMoE(model, *((8, 256) if device == "cuda" else (1, 4)), device)
    stock = torch.compile(network)
    rivals: dict[str, Callable[..., Any]] = {
        OURS: torch.compile(network, backend=backend),
        "upcast, Inductor": functools.partial(stock, form="upcast"),
        "bf16, Inductor": stock,
    }
    for m in tokens:
        ids = torch.randint(model.vocabulary, (m,), device=device)
        yield Contest("decode step", model, m, "bf16", _on(rivals, ids))
