"""Generated programs against float64: `python -m tests.support.fuzz --count 2000`.

Each runs compiled, bound, and bound and compiled. A run is *exact*, or the user was *told* that it
is not. Anything else is a fault: a wrong value, dtype or gradient, a crash, or silent bf16.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import sys
import traceback
import warnings

import torch

import fxprecision
from fxprecision.compiler import dynamo
from fxprecision.errors import PrecisionWarning
from fxprecision.passes.graph import nodes
from tests.support import programs
from tests.support.helpers import BF16, FP32, error

WAYS = ("compiled", "bound", "both")
_ROUNDED = 0.03  # a few of the model's own bf16 roundings, outside the site


def passes_only(module, _):
    dynamo.run_passes(dynamo.context_for(nodes.graphs_in(module), None))
    return module


def _run(function, model, inputs, seed):
    """Return the results, then the gradients of x and of the site's weight."""
    results = function(*inputs)
    draw = torch.Generator().manual_seed(seed)
    seeds = [torch.randn(r.shape, generator=draw).bfloat16() for r in results[:2]]
    sum((r.double() * s.double()).sum() for r, s in zip(results, seeds, strict=False)).backward()
    return [r.detach() for r in results], [inputs[0].grad, next(model.children()).weight.grad]


def _inexact(program, got, plain, want):
    """Say how a run differs from float64 by more than the model's own dtypes explain."""
    results, grads = got
    if program.role == "router":
        if not torch.equal(results[3], want[0][3]):
            return "other experts"
        rounded = want[0][2].to(plain[0][2].dtype)
        # Exact top-k weights, rounded once, differ from float64's rounding in a tie or two.
        if error(results[2], rounded) > (2e-6 if rounded.dtype == FP32 else 1.2e-3):
            return f"top-k weights off by {error(results[2], rounded):.1e}"
    elif results[0].dtype != FP32 or error(results[0], want[0][0]) > 2e-6:
        return f"{results[0].dtype} off by {error(results[0], want[0][0]):.1e}"
    for ours, unchanged, exact in zip(
        (*results, *grads), (*plain[0], *plain[1]), (*want[0], *want[1]), strict=True
    ):
        if ours.is_floating_point() and error(ours, exact) > max(
            _ROUNDED, 2 * error(unchanged, exact)
        ):
            return f"a result or gradient off by {error(ours, exact):.1e}"
    return None


def _changed(program, got, plain):
    """Say what differs from the unmodified program outside the site."""
    if [t.shape for t in got[0]] != [t.shape for t in plain[0]]:
        return "another shape"
    if [None if g is None else g.dtype for g in got[1]] != [g.dtype for g in plain[1]]:
        return "another gradient"
    if program.role == "router" and [got[0][i].dtype for i in (0, 2)] != [
        plain[0][i].dtype for i in (0, 2)
    ]:
        return f"the stream and top-k weights are {got[0][0].dtype} and {got[0][2].dtype}"
    return None


def outcomes(seed, backend=passes_only):
    """Return, for each way, "exact", "told" or the fault."""
    program, found = programs.generate(seed), {}

    def run(dtype, way=None):
        model, inputs = programs.build(program, seed, dtype)
        if way in ("bound", "both"):
            fxprecision.apply(model, inputs)
        compiles = way in ("compiled", "both")
        return _run(
            torch.compile(model, backend=backend) if compiles else model, model, inputs, seed
        )

    plain, want = run(BF16), run(torch.float64)
    for way in WAYS:
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                got = run(BF16, way)
            except Exception:
                found[way] = (
                    "crash: " + " | ".join(traceback.format_exc().strip().splitlines()[-6:])[-500:]
                )
                continue
        told = any(w.category is PrecisionWarning for w in caught)
        fault = _inexact(program, got, plain, want) if not _changed(program, got, plain) else None
        found[way] = _changed(program, got, plain) or (
            "exact" if not fault else "told" if told else fault
        )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--inductor", action="store_true", help="generate code too; 20x as slow")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    seeds, totals = range(arguments.first, arguments.first + arguments.count), collections.Counter()
    work = functools.partial(outcomes, backend="fxprecision" if arguments.inductor else passes_only)
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=200) as pool:
        for seed, found in zip(seeds, pool.imap(work, seeds), strict=True):
            kinds = set(found.values())
            totals[
                "exact"
                if kinds == {"exact"}
                else "told"
                if kinds <= {"exact", "told"}
                else "faulty"
            ] += 1
            if kinds != {"exact"}:
                print(seed, programs.generate(seed).parts, found, flush=True)
    print(dict(totals))
    return int(totals["faulty"] > 0 or totals["exact"] < 0.95 * len(seeds))


if __name__ == "__main__":
    sys.exit(main())
