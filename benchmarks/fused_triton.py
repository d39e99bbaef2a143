"""Build the Triton that Inductor fuses for a layer under `bitwise`, and read it. It needs no GPU.

Inductor writes Triton for CPU tensors, by the code generator that it uses for a GPU. Those sources
are built for a GPU, with the options that Inductor gives them. It exits with 1 on a spill, or on a
contraction, an approximation or a sum of floats that eager code lacks.
"""

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_heuristics
from triton.compiler import ASTSource

import fxprecision
from benchmarks import absent_gpu, binaries, launches
from fxprecision.backend import backend
from fxprecision.compiler import fusion

# Eager code has `rsqrt.approx` too. A correctly rounded float64 quotient begins with `rcp.approx`.
_INEXACT = re.compile(
    r"\b(fma\.\w+\.f32|div\.(full|approx)|(ex2|lg2|sin|cos|sqrt|tanh)\.approx|[\w.]+\.ftz\.f32)"
)
_UNROUNDED = re.compile(r"\b(add|sub|mul)\.f32")  # ptxas may contract these, but none with `.rn`


class _Written(Exception):
    """Inductor has written all kernels, and is about to run them."""


@contextlib.contextmanager
def _sources() -> Iterator[list[str]]:
    found: list[str] = []
    with (
        mock.patch.object(AsyncCompile, "triton", lambda _, name, text, **__: found.append(text)),
        mock.patch.object(AsyncCompile, "wait", mock.Mock(side_effect=_Written)),
        mock.patch.object(fusion, "_passes", lambda *_: True),  # its trial would have to run them
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch(
            "torch._inductor.codegen.triton.TritonScheduling.raise_if_unavailable", create=True
        ),
        config.patch(cpu_backend="triton", fx_graph_cache=False, compile_threads=1),
    ):
        try:
            yield found
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", error), _Written):
                raise


def _built(source: str, target: Any) -> dict[str, Any]:
    notes: dict[str, Any] = {}

    def note(**given: Any) -> Any:
        return lambda function: notes.update(given, function=function)

    kinds: Any = dict.fromkeys(("pointwise", "reduction", "persistent_reduction"), note)
    with mock.patch.multiple(triton_heuristics, **kinds):
        PyCodeCache.load(source.replace("triton_helpers.set_driver_to_cpu()", ""))
    function, meta = notes["function"], notes["triton_meta"]
    blocks = {name: 256 if name[0] == "R" else 4 for name in function.arg_names if "BLOCK" in name}
    options = {"enable_fp_fusion": meta.get("enable_fp_fusion", True), "num_warps": 4}
    if meta.get("disable_ftz"):
        options["enable_reflect_ftz"] = False
    program = ASTSource(function, meta["signature"], {**meta["constants"], **blocks})
    compiled = triton.compile(program, target=target, options=options)
    code = re.sub(r"//.*", "", compiled.asm["ptx"])
    found = [each[0] for pattern in (_INEXACT, _UNROUNDED) for each in pattern.finditer(code)]
    found += ["a sum of floats"] * binaries.adds_floats_along_an_axis(compiled)
    spills = binaries.resources(compiled)["spill_bytes"]
    return {"name": function.__name__, "inexact": sorted(set(found)), "spill_bytes": spills}


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", nargs="?", default="qwen3_moe")
    parser.add_argument("--target", default="sm_90", choices=["sm_80", "sm_90", "sm_100"])
    arguments = parser.parse_args()
    model, ids = launches.built(arguments.architecture, 1), torch.randint(1, 500, (2, 19))
    fxprecision.apply(model, policy="bitwise")
    with absent_gpu.pretending(arguments.target):
        with _sources() as sources:
            torch.compile(model, backend=backend, dynamic=True)(input_ids=ids, use_cache=False)
        target = triton.runtime.driver.active.get_current_target()
        rows = [_built(source, target) for source in sources]
    print(json.dumps(rows, indent=1))
    return int(not rows or any(row["inexact"] or row["spill_bytes"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
