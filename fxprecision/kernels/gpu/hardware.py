"""What the choice of a kernel knows of a GPU."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    name: str  # of its architecture
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    lanes: int = 32
    dependent_launch: bool = False  # whether a launch can start before the last has ended

    def generation(self) -> int:
        """NVIDIA's compute capability, as in 90; 0 for another maker's GPU."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    def unsupported_reason(self) -> str | None:
        if 0 < self.generation() < 80:
            return f"{self.name} has no bf16 matrix instructions; the kernels need sm_80 or later"
        return None


GPUS = {
    "sm_80": Gpu("sm_80", 108, 166912),
    "sm_90": Gpu("sm_90", 132, 232448, dependent_launch=True),
    "sm_100": Gpu("sm_100", 148, 232448, dependent_launch=True),
    "gfx942": Gpu("gfx942", 304, 65536, 64),
}
# Triton's interpreter takes an H100's tiles, and runs one launch after another.
INTERPRETER = GPUS["sm_90"]._replace(dependent_launch=False)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """Describe a device. Fake CUDA tensors with no driver plan as for an H100."""
    if device.type == "cpu":
        return INTERPRETER
    if device.type != "cuda" or not torch.cuda.is_available():
        return GPUS["sm_90"]
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = found.gcnArchName.split(":")[0]
        return Gpu(name, found.multi_processor_count, 65536, found.warp_size)
    shared = getattr(found, "shared_memory_per_block_optin", 49152)
    name = f"sm_{found.major}{found.minor}"
    return Gpu(name, found.multi_processor_count, shared, dependent_launch=found.major >= 9)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that nothing may wait for this device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
