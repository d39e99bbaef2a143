"""Compiling `gemm.cpp` and `body.cpp` for this processor, once, into the cache folder.

The source includes no torch or Python header, so one build serves every version of both.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from fxprecision.ir.steps import FORMULAS
from fxprecision.kernels import cache

_HERE = Path(__file__).parent
_FLAGS = ("-O2", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast")
OPCODES = list(dict.fromkeys(formula.opcode for formula in FORMULAS.values()))
TARGET = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"


def packs() -> bool:
    """Whether to multiply bf16 with AVX-512's dot product instruction.

    AMD's cores run it at twice the rate of FMA. Intel's gain nothing by it.
    """
    macros = _compiler(TARGET)[1]
    return "__AVX512BF16__" in macros and "__znver" in macros


def load(weight_format: int, packed: bool, unit: str = "gemm") -> ctypes.CDLL:
    """Return the library of `unit`.cpp. Raises `OSError` with the cause if it cannot be built."""
    return _build(TARGET, unit, f"-DWEIGHT_FORMAT={weight_format}", f"-DPER_LANE={1 + packed}")


@functools.cache
def _compiler(target: str) -> tuple[list[str], str]:
    """Return the command, and its predefined macros: the compiler's and processor's features."""
    found = (name for name in ("g++", "clang++", "c++") if shutil.which(name))
    compiler = os.environ.get("CXX") or next(found, None)
    if compiler is None:
        raise OSError("no C++ compiler was found; install g++ or set CXX")
    command = [*shlex.split(compiler), *_FLAGS, "-fno-strict-aliasing", *target.split()]
    return command, _run([*command, "-dM", "-E", "-x", "c++", os.devnull])


@functools.cache
def _build(target: str, unit: str, *defines: str) -> ctypes.CDLL:
    command, macros = _compiler(target)
    command = [*command, *defines, f"-DOPCODES={','.join(OPCODES)}", "-Werror=switch"]
    main = _HERE / f"{unit}.cpp"
    sources = [path.read_text() for path in sorted([*_HERE.glob("*.h"), main])]
    # A cache folder that unlike machines share must not hand one of them another's instructions.
    key = hashlib.sha256("\0".join([*command, *sorted(macros.splitlines()), *sources]).encode())
    library = cache.directory() / f"{unit}-{key.hexdigest()[:24]}.so"
    if not _intact(library):
        with tempfile.TemporaryDirectory() as scratch:
            _run([*command, str(main), "-o", f"{scratch}/built.so"])
            built = Path(scratch, "built.so").read_bytes()
        cache.write(library, built + hashlib.sha256(built).digest())
    return ctypes.CDLL(str(library))


def _intact(library: Path) -> bool:
    """Whether a cached library ends in its own checksum. Loading a damaged one can crash."""
    data = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
    return done.stdout
