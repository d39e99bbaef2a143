"""Building a generated kernel for a named GPU without one, and reading what the compiler made."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fxprecision.kernels.gpu.launch import Launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
}


def build(launch: Launch, target: str, options: dict[str, Any]) -> Any:
    """Compile with the specialisation that this launch would get from Triton's JIT."""
    signature, constants, hints = {}, {}, {}
    named = zip(launch.kernel.arg_names, launch.arguments, strict=True)
    for i, (name, value) in enumerate(named):
        if value is None or (name != "M" and isinstance(value, int) and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[name] = _POINTERS[value.dtype] if is_tensor else "i32"
        if is_tensor or (name != "M" and value % 16 == 0):
            hints[(i,)] = [["tt.divisibility", 16]]
    return triton.compile(
        ASTSource(launch.kernel, signature, constants, hints),
        target=TARGETS[target],
        options={"num_warps": launch.warps, "num_stages": launch.stages, **options},
    )


def resources(compiled: Any) -> dict[str, Any]:
    """Return registers, spills, shared memory and the matrix instruction."""
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s+(\d+)", code)
        spills = _number(r"\.private_segment_fixed_size:\s+(\d+)", code)
        mma, tf32 = "mfma" if "v_mfma" in code else None, "xf32" in code
    else:
        code = re.sub(r"//.*", "", compiled.asm["ptx"])
        with tempfile.TemporaryDirectory() as scratch:
            cubin = Path(scratch, "kernel.cubin")
            cubin.write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(cubin)]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers = _number(r"REG:(\d+)", usage)
        spills = _number(r"STACK:(\d+)", usage) + _number(r"LOCAL:(\d+)", usage)
        mma = next((name for name in ("wgmma", "tcgen05.mma", "mma.sync") if name in code), None)
        tf32 = ".tf32" in code or "::tf32" in code
    return {
        "registers": registers,
        "spill_bytes": spills,
        "shared_bytes": compiled.metadata.shared,
        "mma": mma,
        "uses_tf32": tf32,
    }


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise ValueError(f"the compiler's report has no {pattern!r}")
    return int(found.group(1))
