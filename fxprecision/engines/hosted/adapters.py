"""LoRA in a hosted model, by the arithmetic of peft.

Each linear layer has room for a few adapters of the highest rank. Its shapes and addresses never
change, so neither does compiled code or a CUDA graph. A lower rank is padded with zeros, which
changes no bit of the body's GEMM.
"""

import contextlib
import functools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from fxprecision._torch import distributed
from fxprecision.aliases import Args, Json, Layer
from fxprecision.engines.hosted.model import Hosted
from fxprecision.report.bound import bindings_in

NONE = -1  # the slot of a token that has no adapter
PARTS = "lora_A.weight", "lora_B.weight", "lora_scaling"  # after a layer's name
_NAME = re.compile(rf"(?:base_model\.model\.)?(.+)\.({'|'.join(map(re.escape, PARTS))})")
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


def _adapted(group: dist.ProcessGroup | None, layer: Layer, args: Args, result: Tensor) -> Tensor:
    """A forward hook. The layer has [slots, rank, K], [slots, N, rank] and [slots] for `PARTS`."""
    down, up, scaling = layer.lora_down, layer.lora_up, layer.lora_scaling
    x, rows = args[0].flatten(0, -2), result.flatten(0, -2)
    if x.shape[1] < down.shape[2]:  # a row-parallel layer's
        x = distributed.all_gather(x, 1, group)
    x, slots, found = x.to(down.dtype), layer.lora_slots[: len(x), None], rows
    for slot in range(len(down)):
        delta = F.linear(F.linear(x, down[slot]), up[slot])
        delta = (delta.float() * scaling[slot]).to(delta.dtype)
        found = torch.where(slots == slot, (rows + delta).to(rows.dtype), found)
    return found.view(result.shape)


class Adapters:
    """The adapters of one model.

    Attributes:
        slots: [most tokens], the slot of each token in the next step.
        layers: Those that can take an adapter, by name: each linear layer of the decoder that is
            no router and sees every token once.
    """

    def __init__(
        self,
        hosted: Hosted,
        count: int,
        rank: int,
        dtype: torch.dtype,
        tokens: int,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.slots, self._hosted = hosted.zeros(max(tokens, 16)).fill_(NONE), hosted
        self.layers, self.rank, self.dtype = dict[str, Layer](), rank, dtype
        ranks, own = (1, 0) if group is None else (group.size(), group.rank())
        hook, self._rows = functools.partial(_adapted, group), dict[Layer, slice]()
        for name, (layer, width) in _widths(hosted).items():
            shapes = (count, rank, layer.in_features), (count, width, rank), (count,)
            for part, shape in zip(("down", "up", "scaling"), shapes, strict=True):
                room = self.slots.new_zeros(shape, dtype=dtype if shape[1:] else torch.float32)
                layer.register_buffer(f"lora_{part}", room, persistent=False)
            layer.register_buffer("lora_slots", self.slots, persistent=False)
            layer.register_forward_hook(hook)
            first = own * (layer.out_features // width) // ranks * width
            self.layers[name], self._rows[layer] = layer, slice(first, first + width)

    def part(self, given: str, values: Tensor) -> Part | None:
        """Return a tensor of an adapter, or None for any other. Raises `ValueError` for a misfit."""
        if not (found := _NAME.fullmatch(given)):
            return None
        name, kind = self._hosted.weights.own_name(f"{found[1]}.weight"), PARTS.index(found[2])
        if (layer := self.layers.get(name.removesuffix(".weight"))) is None:
            raise ValueError(
                f"{found[1]} cannot take an adapter: only the decoder's linear layers can, without "
                "routers and experts"
            )
        if kind < 2:
            rank, size = values.shape[:: -1 if kind else 1]
            if size != (layer.in_features, layer.out_features)[kind]:
                raise ValueError(f"{given} has the shape {tuple(values.shape)}, of another model")
            if rank > self.rank:
                raise ValueError(f"{given} has rank {rank}; set max_lora_rank to that or more")
        return Part(layer, kind, values[self._rows[layer]] if kind == 1 else values)

    def read(self, folder: str) -> list[Part]:
        """Return the adapter that peft has saved there. Raises `ValueError` if it cannot run."""
        config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        odd = [name for name in _VARIANTS if config.get(name)]
        if odd := odd + ["bias"] * (config.get("bias", "none") != "none"):
            raise ValueError(f"the adapter in {folder} has {odd[0]}, and only plain LoRA is served")
        file = Path(folder, "adapter_model.safetensors")
        saved = load_state_dict(str(file if file.exists() else file.with_suffix(".bin")))
        for key, values in list(saved.items()):
            if (found := _NAME.fullmatch(key)) and found[2] == PARTS[0]:
                scaling = _scaling(config, found[1], len(values))
                saved[f"{found[1]}.{PARTS[2]}"] = torch.tensor(scaling, dtype=torch.float32)
        parts = {key: self.part(key, values) for key, values in saved.items()}
        for key in (key for key, part in parts.items() if part is None):
            raise ValueError(f"the adapter in {folder} has {key}, and only plain LoRA is served")
        return [part for part in parts.values() if part is not None]

    @torch.no_grad()
    def put(self, slot: int, parts: list[Part], whole: bool = True) -> None:
        """Write parts of an adapter to a slot. If they are the `whole` of it, the rest is zeros."""
        for layer in self.layers.values() if whole else ():
            for room in (layer.lora_down, layer.lora_up):
                room[slot] = 0
        for layer, kind, values in parts:
            room = (layer.lora_down, layer.lora_up, layer.lora_scaling)[kind][slot].zero_()
            room[tuple(map(slice, values.shape if room.dim() else ()))] = values.to(room.device)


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
