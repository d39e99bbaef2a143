"""LoRA in a hosted model, by the arithmetic of peft.

A linear layer has slots for adapters. One that an engine fills has room for the highest rank, so
its shapes and addresses never change, and neither does compiled code or a CUDA graph. A lower rank
is padded with zeros, which changes no bit of the body's GEMM.
"""

import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from fxprecision._torch import distributed, dynamo_hints
from fxprecision.aliases import Args, Json, Layer
from fxprecision.engines.hosted.model import Hosted
from fxprecision.engines.model_setup import ADAPTER_PARTS as PARTS
from fxprecision.engines.model_setup import plain_name
from fxprecision.report.bound import bindings_in

SENT = -1  # the slot of an adapter that comes among the weights, for tokens that name no other
_NAME = re.compile(rf"(.+)\.({'|'.join(map(re.escape, PARTS))})")
# Options with which peft computes something else than `W x + B A x * scaling`.
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
)
_TRIED = 3  # tokens


class Part(NamedTuple):
    """Where one of a layer's `PARTS` goes in a slot, and its values on this rank."""

    layer: Layer
    kind: int
    values: Tensor

    def rank(self) -> int:
        return self.values.shape[self.kind] if self.kind < 2 else 0


def _adapted(group: str, layer: Layer, args: Args, result: Tensor) -> Tensor:
    """A forward hook. Each of the layer's slots has [rank, K], [N, rank] and [1] for `PARTS`."""
    if not layer.lora_rooms:
        return result
    x, rows = args[0].flatten(0, -2), result.flatten(0, -2)
    if x.shape[1] < layer.in_features:  # a row-parallel layer's
        x = distributed.join_columns(x, layer.in_features // x.shape[1], group)
    slots, found = layer.lora_slots[: len(x), None], rows
    for slot, (down, up, scaling) in layer.lora_rooms.items():
        delta = F.linear(F.linear(x.to(down.dtype), down), up)
        delta = (delta.float() * scaling).to(delta.dtype)
        found = torch.where(slots == slot, (rows + delta).to(rows.dtype), found)
    return found.view(result.shape)


class Adapters:
    """The adapters of one model, for steps of up to `tokens`.

    Attributes:
        slots: [tokens], the slot of each token in the next step.
        layers: Those that can take an adapter, by name: each linear layer of the decoder that is
            no router or expert, and sees every token once.
        has_grown: Whether a layer has a new slot, which a CUDA graph lacks. Its owner resets this.
    """

    def __init__(self, hosted: Hosted, tokens: int, group: dist.ProcessGroup | None) -> None:
        self.slots, self.layers = hosted.zeros(max(tokens, 16)).fill_(SENT), dict[str, Layer]()
        self.has_grown, self._rows, self._rank = False, dict[Layer, slice](), 0
        ranks, own = (1, 0) if group is None else (group.size(), group.rank())
        hook = functools.partial(_adapted, "" if group is None else group.group_name)
        for name, (layer, width) in _widths(hosted).items():
            vars(layer).update(lora_rooms={}, lora_slots=self.slots)
            layer.register_forward_hook(hook)
            first = own * (layer.out_features // width) // ranks * width
            self.layers[plain_name(name)], self._rows[layer] = layer, slice(first, first + width)

    def make_room(self, count: int, rank: int, dtype: torch.dtype) -> None:
        """Give every layer the slots from 0 to `count`."""
        self._rank = rank
        for layer, slot in itertools.product(self.layers.values(), range(count)):
            layer.lora_rooms[slot] = self._room(layer, rank, dtype)

    @torch.inference_mode(False)
    def _room(self, layer: Layer, rank: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        rows, zeros = self._rows[layer], functools.partial(torch.zeros, device=self.slots.device)
        shapes = (rank, layer.in_features), (rows.stop - rows.start, rank)
        room = *(zeros(shape, dtype=dtype) for shape in shapes), zeros(1, dtype=torch.float32)
        for tensor in room:
            dynamo_hints.mark_static(tensor)
        return room

    def others(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Put an adapter's tensors in the slot `SENT`, and yield the rest.

        A layer's own weight comes first, and empties that slot: it may have an adapter merged in.
        """
        for name, values in weights:
            if (part := self.part(name, values)) is None:
                layer: Layer = self.layers.get(plain_name(name).removesuffix(".weight"))
                if layer is not None and SENT in layer.lora_rooms:
                    layer.lora_rooms[SENT][1].zero_()
                yield name, values
                continue
            rooms, rank = part.layer.lora_rooms, part.rank()
            held = rooms[SENT][0] if SENT in rooms else None
            if rank and (held is None or len(held) < rank or held.dtype != values.dtype):
                rooms[SENT], self.has_grown = self._room(part.layer, rank, values.dtype), True
            elif held is None:
                raise ValueError(f"{name} has come before its {PARTS[0]}")
            self.put(SENT, [part], whole=False)

    def part(self, given: str, values: Tensor) -> Part | None:
        """Return a tensor of an adapter, or None for any other. A misfit is a `ValueError`."""
        if not (found := _NAME.fullmatch(given)):
            return None
        kind = PARTS.index(found[2])
        if (layer := self.layers.get(plain_name(found[1]))) is None:
            raise ValueError(
                f"{found[1]} cannot take an adapter: only the decoder's linear layers can, without "
                "routers and experts"
            )
        if kind < 2 and values.shape[1 - kind] != (layer.in_features, layer.out_features)[kind]:
            raise ValueError(f"{given} has the shape {tuple(values.shape)}, of another model")
        return Part(layer, kind, values[self._rows[layer]] if kind == 1 else values)

    def read(self, folder: str) -> list[Part]:
        """Return the adapter that peft has saved there. Raises `ValueError` if it cannot run."""
        config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        file = Path(folder, "adapter_model.safetensors")
        saved = load_state_dict(str(file if file.exists() else file.with_suffix(".bin")))
        return self.parts(config, saved, f"the adapter in {folder}")

    def parts(self, config: Json, saved: dict[str, Tensor], called: str) -> list[Part]:
        """As `read`, from peft's config and state dict."""
        odd, saved = [name for name in _VARIANTS if config.get(name)], dict(saved)
        if odd := odd + ["bias"] * (config.get("bias", "none") != "none"):
            raise ValueError(f"{called} has {odd[0]}, and only plain LoRA is served")
        for key, values in list(saved.items()):
            if (found := _NAME.fullmatch(key)) and found[2] == PARTS[0]:
                scaling = _scaling(config, plain_name(found[1]), len(values))
                saved[f"{found[1]}.{PARTS[2]}"] = torch.tensor([scaling], dtype=torch.float32)
        parts = []
        for key, values in saved.items():
            if (part := self.part(key, values)) is None:
                raise ValueError(f"{called} has {key}, and only plain LoRA is served")
            if part.rank() > self._rank:
                raise ValueError(f"{key} has rank {part.rank()}; set max_lora_rank to that or more")
            parts.append(part)
        return parts

    @torch.no_grad()
    def put(self, slot: int, parts: list[Part], whole: bool = True) -> None:
        """Write parts of an adapter to a slot. If they are the `whole` of it, the rest is zeros."""
        for layer in self.layers.values() if whole else ():
            for room in layer.lora_rooms[slot]:
                room.zero_()
        for layer, kind, values in parts:
            layer.lora_rooms[slot][kind].zero_()[tuple(map(slice, values.shape))].copy_(values)


def _scaling(config: Json, name: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", name))
    return next(own, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _widths(hosted: Hosted) -> dict[str, tuple[nn.Linear, int]]:
    """Return the layers that can take an adapter, with the width of their output on this rank."""
    routers = [m for m, binding in bindings_in(hosted.decoder) if binding.sites]
    weights = {site.name for _, binding in bindings_in(hosted.decoder) for site in binding.sites}
    inside, seen = set(hosted.decoder.modules()), dict[str, list[tuple[nn.Linear, torch.Size]]]()
    with contextlib.ExitStack() as stack, torch.no_grad():
        for name, layer in hosted.model.named_modules():
            is_site = layer in routers or f"{name}.weight" in weights
            if isinstance(layer, nn.Linear) and layer in inside and not is_site:

                def note(own: nn.Linear, _: Args, out: Tensor, name: str = name) -> None:
                    seen.setdefault(name, []).append((own, out.shape))

                stack.enter_context(layer.register_forward_hook(note))
        hosted.survey(_TRIED)
    return {
        name: (calls[0][0], calls[0][1][-1])
        for name, calls in seen.items()
        if all(shape[:-1].numel() == _TRIED for _, shape in calls) and ".experts." not in name
    }
