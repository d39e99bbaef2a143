"""Reading what Triton's compiler made of a kernel."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton


def _cuobjdump(compiled: Any, flag: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        cubin = Path(scratch, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        env = {**os.environ, "NVDISASM_PATH": str(tool.parent)}
        command = [str(tool), flag, str(cubin)]
        return subprocess.run(command, capture_output=True, text=True, check=True, env=env).stdout


def sass(compiled: Any) -> list[tuple[int, str]]:
    """Return each machine instruction with its address."""
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.+?)\s*;", _cuobjdump(compiled, "-sass"))
    return [(int(address, 16), text) for address, text in found]


def main_loop(code: list[tuple[int, str]]) -> list[str]:
    """Return the shortest loop that holds a matrix instruction; nothing if there is none."""
    loops = [
        [text for at, text in code if int(jump.group(1), 16) <= at <= end]
        for end, branch in code
        if (jump := re.search(r"\bBRA\b.*?(0x[0-9a-f]+)", branch))
    ]
    return min((loop for loop in loops if "MMA" in " ".join(loop)), key=len, default=[])


def _wgmma_in_flight(loop: list[str]) -> bool | None:
    """Whether a step can end with a wgmma still running: only a flush may wait for them all."""
    if not any("HGMMA" in text for text in loop):
        return None
    return any(re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x[1-9]", text) for text in loop)


def _copy_bits(loop: list[str]) -> list[int]:
    """The widths of the loop's loads from device memory. A TMA copy is none of them."""
    widths = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128}
    loads = [m.group(0).split(".") for text in loop if (m := re.search(r"\bLDG(STS)?\.\S+", text))]
    return sorted({next((widths[p] for p in parts if p in widths), 32) for parts in loads})


def adds_floats_along_an_axis(compiled: Any) -> bool:
    """Triton gives such a sum the order of a layout, which follows sizes and alignment."""
    reductions = re.findall(r'"tt\.reduce".*?tt\.reduce\.return', compiled.asm["ttir"], re.S)
    return any("arith.addf" in each for each in reductions)


def resources(compiled: Any) -> dict[str, Any]:
    """Return registers, spills and shared memory, and what the machine code shows of the loop."""
    loop: list[str] = []
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s+(\d+)", code)
        spills = _number(r"\.private_segment_fixed_size:\s+(\d+)", code)
        mma, tf32 = "mfma" if "v_mfma" in code else None, "xf32" in code
    else:
        code, usage = re.sub(r"//.*", "", compiled.asm["ptx"]), _cuobjdump(compiled, "-res-usage")
        registers = _number(r"REG:(\d+)", usage)
        spills = _number(r"STACK:(\d+)", usage) + _number(r"LOCAL:(\d+)", usage)
        mma = next((name for name in ("wgmma", "tcgen05.mma", "mma.sync") if name in code), None)
        tf32 = ".tf32" in code or "::tf32" in code
        loop = main_loop(sass(compiled)) if mma else []
    return {
        "registers": registers,
        "spill_bytes": spills,
        "shared_bytes": compiled.metadata.shared,
        "mma": mma,
        "uses_tf32": tf32,
        "loop_instructions": len(loop) or None,
        "wgmma_in_flight": _wgmma_in_flight(loop),
        "copy_bits": _copy_bits(loop),
        "dependent_launch": "griddepcontrol" in code,
    }


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise ValueError(f"the compiler's report has no {pattern!r}")
    return int(found.group(1))
