"""A Triton driver for a GPU that is not there, so that Triton's own JIT can run without one.

Kernels are specialised and compiled as for the real GPU. A launch is noted, and does nothing.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fxprecision.kernels.gpu.hardware import GPUS

_TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

# The latest calls of the launcher: the binary's hash, the grid and the kernel's arguments.
launches: deque[tuple[str, tuple[int, ...], tuple[Any, ...]]] = deque(maxlen=3)


class _Driver:
    def __init__(self, target: str) -> None:
        self._target, self.utils = _TARGETS[target], self
        self._index = list(_TARGETS).index(target)  # the JIT keeps its binaries by device

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return self._index

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": GPUS[list(_TARGETS)[device]].shared_bytes}

    def load_binary(self, *_: Any) -> tuple[Any, ...]:
        """Module, function, registers, spills and most threads. With no module, none is freed."""
        return None, None, 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *given: launches.append((metadata.hash, given[:3], given[9:]))


@contextlib.contextmanager
def pretending(target: str) -> Iterator[None]:
    before = driver._active  # reading `active` would look for a real driver
    driver.set_active(_Driver(target))
    try:
        yield
    finally:
        driver.set_active(before)
