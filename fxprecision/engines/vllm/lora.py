"""What vLLM's runner asks of a LoRA manager, for a hosted model.

vLLM's own manager serves only its own layers, whose kernels round otherwise than peft.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from fxprecision.engines.hosted.adapters import SENT, Adapters, Part
from fxprecision.engines.vllm import hooks

Request = Any  # vLLM's `LoRARequest`


class Manager:
    """Keeps up to `most` adapters on the host, and the latest ones in `slots` on the device."""

    def __init__(self, adapters: Adapters, slots: int, most: int) -> None:
        self.adapters, self._slots, self._most = adapters, slots, most
        self._read, self._placed = OrderedDict[int, list[Part]](), OrderedDict[int, int]()
        self._pinned = set[int]()

    def _slot_for(self, key: int, in_use: set[int]) -> int:
        if key not in self._placed:
            if len(self._placed) == self._slots:
                del self._placed[self._oldest(self._placed, in_use, "max_loras")]
            self._placed[key] = min(set(range(self._slots)) - set(self._placed.values()))
            self.adapters.put(self._placed[key], self._read.get(key, []))
        self._placed.move_to_end(key)
        return self._placed[key]

    def _oldest(self, keys: Iterable[int], in_use: set[int], option: str) -> int:
        for key in keys:
            if key not in in_use | self._pinned:
                return key
        raise RuntimeError(f"there is no room for another adapter; raise {option}")

    def _keep(self, key: int, parts: list[Part], in_use: set[int]) -> None:
        if key not in self._read and len(self._read) >= self._most:
            self.remove_adapter(self._oldest(self._read, in_use, "max_cpu_loras"))
        self._read[key] = parts
        if key in self._placed:
            self.adapters.put(self._placed[key], parts)

    def _load(self, request: Request, in_use: set[int]) -> None:
        if request.lora_int_id not in self._read or request.load_inplace:
            self._keep(request.lora_int_id, self._parts(request), in_use)
        self._read.move_to_end(request.lora_int_id)

    def _parts(self, request: Request) -> list[Part]:
        if tensors := getattr(request, "lora_tensors", None):  # verl's requests carry the adapter
            return self.adapters.parts(request.peft_config, tensors, "the adapter that was sent")
        try:
            return self.adapters.read(hooks.find(*hooks.ADAPTER_FOLDER)(request.lora_path))
        except FileNotFoundError as error:  # a server answers this one with a 404
            missing = hooks.find(*hooks.NO_ADAPTER)
            raise missing(request.lora_name, request.lora_path) from error

    def set_active_adapters(self, requests: set[Request], mapping: Any) -> None:
        in_use = {request.lora_int_id for request in requests}
        for request in requests:
            self._load(request, in_use)
            self._slot_for(request.lora_int_id, in_use)
        slots = [self._placed.get(key, SENT) for key in mapping.index_mapping]
        room = self.adapters.slots
        on_the_host = torch.tensor(slots, device="cpu", pin_memory=room.is_cuda)
        room[: len(slots)].copy_(on_the_host, non_blocking=True)

    def add_adapter(self, request: Request) -> bool:
        self._load(request, set())
        return True

    def remove_adapter(self, key: int) -> bool:
        self._pinned.discard(key)
        self._placed.pop(key, None)
        return self._read.pop(key, None) is not None

    def pin_adapter(self, key: int) -> bool:
        if key not in self._read:
            raise ValueError(f"cannot pin adapter {key}, which has not been added")
        self._slot_for(key, set())
        self._pinned.add(key)
        return True

    def list_adapters(self) -> set[int]:
        return set(self._read)

    def remove_all_adapters(self) -> None:
        for key in self.list_adapters():
            self.remove_adapter(key)

    # For vLLM's warm-up. Any adapter costs the same here, so its dummies are empty.

    def add_dummy_lora(self, request: Request, rank: int) -> None:
        if request.lora_int_id not in self._read:
            self._keep(request.lora_int_id, [], set())

    def get_dummy_lora_warmup_rank(self, rank: int) -> int:
        return rank

    def dummy_lora_cache(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
