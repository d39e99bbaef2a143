"""Reading what Triton's compiler made of a kernel."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton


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
