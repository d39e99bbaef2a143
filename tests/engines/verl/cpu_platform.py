"""A CPU as one of verl's hardware platforms. verl's own are all accelerators."""

import contextlib
import importlib
import types

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import PlatformRegistry
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.utils import distributed, import_utils

# verl would ask for gloo on the CPU twice.
distributed.initialize_global_process_group_ray.__defaults__ = None, "gloo"
import_utils.is_trl_available = lambda: False  # verl knows only an older TRL than the tests' own
torch.Tensor.pin_memory = lambda self: self  # for the reference, which FSDP offloads


def _nothing(*_, **__):
    return 0


_init_utils._check_module_states_for_sync_module_states = _nothing  # it refuses a CPU


class _Device(types.ModuleType):
    """`torch.cpu`, with the questions about memory that only `torch.cuda` answers."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, _nothing)

    def mem_get_info(self, *_):
        return 1 << 30, 1 << 30

    def get_device_name(self, *_):
        return "CPU"


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", _Device("cpu")
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False  # so weights go through shared memory

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


# It makes a device's name from an index. This import asks for the platform, so it comes last.
importlib.import_module("verl.utils.fsdp_utils").load_fsdp_model_to_gpu = _nothing
