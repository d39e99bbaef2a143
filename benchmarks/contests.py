"""What is timed against what. A contest is one piece of work, done in every rival way."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fxprecision
from benchmarks.shapes import Head, Model, Router, logits_of, random_weight
from benchmarks.timing import Run
from benchmarks.tiny_moe import TinyMoE
from fxprecision.backend import backend  # not by name: the package need not be installed

OURS, INVARIANT = "fxprecision", "fxprecision, batch-invariant"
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
    replayable: bool = True  # under a CUDA graph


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
    """The error of the mixing weights, laid out by expert, so that a wrong expert counts."""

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
            yield Contest("router", model, m, label, _on(rivals, x), error, *sizes)


def router_gemms(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    for label, dtype in WEIGHTS.items() if model.experts else ():
        weight = random_weight(model.experts, model.hidden, dtype, device)
        for m in tokens:
            x, partial = _hidden(model, m, device), functools.partial
            runs: dict[str, Run] = {
                OURS: partial(fxprecision.linear, x, weight),
                INVARIANT: partial(fxprecision.linear, x, weight, batch_invariant=True),
                "fp32 F.linear": partial(F.linear, x.float(), weight.float()),
                "bf16, eager": partial(F.linear, x, weight.bfloat16()),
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
        yield Contest("head", model, m, "bf16", _on(rivals, x), error, *sizes)


def _with_backward(
    forward: Callable[..., Tensor], x: Tensor, weight: Tensor, seed: Any = None
) -> Any:
    with torch.enable_grad():
        result = forward(x, weight)
        return torch.autograd.grad(
            result, (x, weight), None if seed is None else seed.to(result.dtype)
        )


def training(model: Model, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    weight = random_weight(model.vocabulary, model.hidden, torch.bfloat16, device).requires_grad_()
    for m in tokens:
        x = _hidden(model, m, device).requires_grad_()
        labels = torch.randint(model.vocabulary, (m,), device=device)

        def unfused(x: Tensor, weight: Tensor, form: str, labels: Tensor = labels) -> Tensor:
            return F.cross_entropy(
                logits_of(x, weight, None, form).float(), labels, reduction="sum"
            )

        losses: dict[str, Callable[..., Tensor]] = {
            OURS: lambda x, w, y=labels: -fxprecision.log_probs(x, w, y).sum(),
            "upcast, Inductor": functools.partial(
                torch.compile(unfused, dynamic=False), form="upcast"
            ),
            "bf16, Inductor": functools.partial(torch.compile(unfused, dynamic=False), form="bf16"),
        }
        with contextlib.suppress(ImportError):
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            if device == "cuda":
                liger = LigerFusedLinearCrossEntropyLoss(reduction="sum")
                losses["Liger"] = lambda x, w, y=labels, loss=liger: loss(w, x, y)
        wide = (x[:4].detach().double().requires_grad_(), weight.detach().double().requires_grad_())
        few = functools.partial(unfused, form="float64", labels=labels[:4])
        want = _with_backward(few, *wide)[0]
        del wide
        runs = _on({k: functools.partial(_with_backward, v) for k, v in losses.items()}, x, weight)
        error = functools.partial(lambda grads, want: relative_error(grads[0], want), want=want)
        flops = 6 * m * weight.numel()
        yield Contest("log-probs and backward", model, m, "bf16", runs, error, 0, flops, False)
        if device == "cuda" or m * model.vocabulary < 1 << 26:
            forwards: dict[str, Callable[..., Tensor]] = {
                OURS: fxprecision.linear,
                "upcast, eager": functools.partial(logits_of, bias=None, form="upcast"),
            }
            seed = torch.randn(m, model.vocabulary, device=device)
            steps = {k: functools.partial(_with_backward, v) for k, v in forwards.items()}
            runs = _on(steps, x, weight, seed)
            yield Contest("head and backward", model, m, "bf16", runs, None, 0, flops, False)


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
