"""bf16, the fp32 upcast and fxprecision side by side, on a small built-in MoE model."""

import functools
import sys
from typing import Any

import torch
from tabulate import tabulate

import fxprecision
from benchmarks.shapes import Model, Router
from benchmarks.tiny_moe import TinyMoE
from fxprecision.kernels import timing

MODEL = Model("demo", hidden=512, vocabulary=32768, experts=32, top_k=4, renormalize=True)
# The model's own code for its sites, and the backend that compiles it.
VARIANTS = {
    "bf16": ("bf16", "inductor"),
    "fp32 upcast": ("upcast", "inductor"),
    "fxprecision": ("bf16", "fxprecision"),
}


def _errors(inputs: list[tuple[Any, torch.Tensor]], form: str, backend: str) -> list[str]:
    """Run each site on the input that it had, and compare with float64."""
    wrong, error = [], 0.0
    for site, x in inputs:
        got = (torch.compile(site, backend=backend) if backend == "fxprecision" else site)(x, form)
        want = site(x, "float64")
        if isinstance(site, Router):
            wrong.append((got[1].sort().values != want[1].sort().values).any(-1))
        else:
            error = (got.double().log_softmax(-1) - want.log_softmax(-1)).abs().mean().item()
    return [f"{torch.stack(wrong).any(0).float().mean():.1%}", f"{error:.1e}"]


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = TinyMoE(MODEL, layers=3, inner=16, device=device)
    ids = torch.randint(MODEL.vocabulary, (512,), device=device)
    print(fxprecision.explain(model, (ids[:4],)), end="\n\n")

    inputs: list[tuple[Any, torch.Tensor]] = []
    sites = [*(m for m in model.modules() if isinstance(m, Router)), model.head]
    hooks = [
        site.register_forward_pre_hook(lambda m, a: inputs.append((m, a[0]))) for site in sites
    ]
    model(ids)
    for hook in hooks:
        hook.remove()
    rows, runs = [], {}
    for name, (form, backend) in VARIANTS.items():
        print(f"compiling {name} ...", file=sys.stderr)
        rows.append([name, *_errors(inputs, form, backend)])
        runs[name] = functools.partial(torch.compile(model, backend=backend), ids[:4], form)
        runs[name]()
    times = timing.wall_times(dict(runs), device, 0.5)
    header = [
        "",
        "tokens with a wrong expert",
        "mean log-prob error",
        f"ms for 4 tokens ({device})",
    ]
    table = [[*row, f"{times[row[0]] / 1e3:.2f}"] for row in rows]
    print(f"\n{tabulate(table, header, disable_numparse=True)}")
    print("\nErrors are at the sites, against float64 on the same input, over 512 tokens.")


if __name__ == "__main__":
    main()
