"""Figures on a real checkpoint: site errors when compiled, and overheads."""

import argparse
import contextlib
import copy
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import fxprecision
from fxprecision.audit import loading
from fxprecision.binding.plan.invariance_check import cache_argument
from fxprecision.ir import steps
from fxprecision.ir.spec import decode
from fxprecision.kernels import dispatch, timing

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@contextlib.contextmanager
def op_calls() -> Iterator[list[tuple[Any, Tensor, Tensor, Any]]]:
    """Record each op's spec, input, weight and result as compiled code calls it."""
    seen, run = [], dispatch.run

    def spy(tail: str, spec: str, x: Tensor, weight: Tensor, **named: Any) -> Any:
        result = run(tail, spec, x, weight, **named)
        kept = tuple(t.clone() for t in result) if tail == "route" else result.clone()
        seen.append((decode(spec), x.clone(), weight, kept))
        return result

    dispatch.run = spy  # type: ignore[assignment]
    try:
        yield seen
    finally:
        dispatch.run = run


def site_errors(model: Any, ids: Tensor, top_k: int = 0) -> dict[str, float]:
    """Run a model whose routers take a plain top-k; compare each op with float64 on its input.

    `top_k` is for routers that choose outside their op, as under `bitwise`.
    """
    with op_calls() as seen:
        model(input_ids=ids, use_cache=False)
    wrong, error = [torch.zeros(ids.numel(), dtype=torch.bool)], 0.0
    seen = [call for call in seen if call[0].role in ("router", "lm_head")]
    for spec, x, weight, result in seen:
        logits = steps.run(spec.steps, x.double() @ weight.double().T)
        if spec.routing:
            want = logits.topk(spec.routing.top_k).indices
            wrong.append((result[1].sort().values != want.sort().values).any(-1).cpu())
        elif spec.role == "router":
            got, want = (t.topk(top_k).indices.sort().values for t in (result, logits))
            wrong.append((got != want).any(-1).cpu())
        else:
            error = float((result.double().log_softmax(-1) - logits.log_softmax(-1)).abs().mean())
    share = float(torch.stack(wrong).any(0).double().mean())
    return {"sites": len(seen), "wrong expert sets": share, "mean log-prob error": error}


def compiled(loaded: loading.Loaded, ids: Tensor) -> None:
    model: Any = loaded.model
    passes: list[float] = []
    handler = logging.Handler()
    handler.emit = lambda r: passes.append(r.args[1]) if "took" in r.msg else None  # type: ignore
    logging.getLogger("fxprecision").addHandler(handler)
    logging.getLogger("fxprecision").setLevel(logging.DEBUG)
    model.compile(backend="fxprecision")
    start = time.perf_counter()
    model(input_ids=ids, use_cache=False)
    first = time.perf_counter() - start
    later = timing.wall_times({"": lambda: model(input_ids=ids, use_cache=False)}, "cpu", 0)[""]
    seconds = first - later / 1e6
    print(f"compile: {seconds:.0f} s, of which the passes {sum(passes) / 1e3:.2f} s")
    print(site_errors(model, ids))
    report = fxprecision.verify(model, kwargs={"input_ids": ids, "use_cache": False})
    print(str(report).splitlines()[0])


def generated(loaded: loading.Loaded, _: Tensor) -> None:
    model: Any = loaded.model
    model.compile(backend="fxprecision", dynamic=True)
    prompt = loaded.tokenizer("The capital of France is", return_tensors="pt")
    with op_calls() as seen, dispatch.observed() as served:
        out = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    sites, kernels = {weight.data_ptr() for _, _, weight, _ in seen}, {c.kernel for c in served}
    fallbacks = sum(call.fallback is not None for call in served)
    print(repr(loaded.tokenizer.decode(out[0])))
    print(f"{len(seen)} calls at {len(sites)} sites on {', '.join(kernels)}; {fallbacks} fell back")


def promised(loaded: loading.Loaded, ids: Tensor) -> None:
    """Bound and compiled, under each preset: the sites, and an eager sampler against that pass."""
    model: Any = loaded.model
    for preset in ("accurate", "bitwise"):
        with fxprecision.apply(model, policy=preset), dispatch.observed() as served:
            trainer = torch.compile(model, backend="fxprecision", dynamic=False)
            out = model.generate(
                ids[:, :-64], min_new_tokens=64, max_new_tokens=64, do_sample=True,
                output_logits=True, return_dict_in_generate=True,
            )  # fmt: skip
            errors = site_errors(trainer, out.sequences, model.config.num_experts_per_tok)
            del errors["mean log-prob error"]  # bitwise scales the logits outside the op
            logits = trainer(input_ids=out.sequences, use_cache=False).logits[0, -65:-1]
        ours, theirs = (t.double().log_softmax(-1) for t in (logits, torch.cat(out.logits)))
        kl = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
        kernels = ", ".join(sorted({call.kernel for call in served}))
        fallbacks = sum(call.fallback is not None for call in served)
        print(f"{preset}: {errors}; KL {kl:.2g}; on {kernels}; {fallbacks} calls fell back")


def overhead(loaded: loading.Loaded, ids: Tensor) -> None:
    """One cached decode step, eager, of a plain and of a bound copy of the model, in turns.

    Both are copies on the same weights, since a copy can be slower than the model that was loaded.
    """
    model: Any = loaded.model
    keyword = cache_argument(model)
    cache = getattr(model(input_ids=ids[:, :32]), keyword)
    times: dict[str, list[float]] = {"plain": [], "bound": []}
    copies = {name: copy.deepcopy(model, {id(p): p for p in model.parameters()}) for name in times}
    fxprecision.apply(copies["bound"])
    for turn in range(200):
        for name in sorted(times, reverse=bool(turn % 2)):
            start = time.perf_counter()
            copies[name](input_ids=ids[:, 32:33], **{keyword: cache})
            times[name].append(time.perf_counter() - start)
            cache.crop(-1)
    ratio = statistics.median(bound / plain for plain, bound in zip(*times.values(), strict=True))
    print(f"decode step: {statistics.median(times['plain']) * 1e3:.0f} ms; with apply {ratio:.3f}x")


MEASURES: dict[str, Callable[[loading.Loaded, Tensor], None]] = {
    function.__name__: function for function in (compiled, generated, promised, overhead)
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=list(MEASURES))
    parser.add_argument("--model", default=GRANITE)
    arguments = parser.parse_args()
    device = None if arguments.measure == "promised" else "cpu"
    loaded = loading.with_weights(arguments.model, "bfloat16", device, trust=False)
    ids = next(loading.batches(loaded, None, 512, 512)).ids
    assert ids is not None
    MEASURES[arguments.measure](loaded, ids)


if __name__ == "__main__":
    main()
