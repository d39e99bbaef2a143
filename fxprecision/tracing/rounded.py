"""Finding the fp32 values that loading or `.to(bfloat16)` has rounded, and what they were.

A tensor counts only if it equals the rounded original, so one that was trained since never does.
"""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision._torch import dispatcher
from fxprecision.body import rotary
from fxprecision.errors import PolicyError
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.passes.context import Context
from fxprecision.policy.model import Policy, Rule, kernel_at
from fxprecision.semantics import selection_bias
from fxprecision.semantics.names import plain_path
from fxprecision.tracing import checkpoints
from fxprecision.tracing.checkpoints import Stored, likeness

MIXED_PRECISION = "FXPRECISION_MIXED_PRECISION"
_WIDE = ("float32", "float64")


class Rounded(NamedTuple):
    """A tensor of the model, the fp32 values that it was rounded from, and where those are kept."""

    name: str
    tensor: Tensor
    values: Tensor
    source: str = "checkpoint"

    def warning(self) -> str:
        return (
            f"{self.name} is float32 by the {self.source}, but loading has rounded it; "
            "fxprecision.apply(model) restores it"
        )


def is_mixed_precision() -> bool:
    """Whether the trainer rounds every parameter to 16 bits for its passes, as FSDP does."""
    return os.environ.get(MIXED_PRECISION) == "1"


def notes_on(restored: list[Rounded]) -> list[str]:
    names = {own.source: [r.name for r in restored if r.source == own.source] for own in restored}
    return [
        f"restored in float32 from the {source}: {own[0]}"
        + f" and {len(own) - 1} more" * (len(own) > 1)
        for source, own in names.items()
    ]


def in_model(model: nn.Module, runs: list[Context]) -> list[Rounded]:
    """Return the routers, selection biases and rotary frequencies that can be restored."""
    routers, biases = _of_routers(runs)
    routers = {} if is_mixed_precision() else routers  # each pass would round them again
    stored = _checkpoint_of(model) if routers or biases else {}
    found = [router(stored, name, *pair) for name, pair in routers.items()]
    found += [_in_checkpoint(stored, name, bias) for name, bias in biases.items()]
    return [*filter(None, found), *_frequencies(model, runs[0].policy)]


def refuse_the_lost(model: nn.Module, runs: list[Context], found: list[Rounded]) -> None:
    """Raise for a tensor that is known to be rounded, and cannot be restored.

    A 16-bit selection bias is known to be if transformers would have loaded it in fp32.
    """
    for each in (each for each in found if sharded.is_sharded(each.tensor)):
        raise PolicyError(
            f"loading has rounded {each.name}, and it is sharded; call apply before sharding"
        )
    lists = (getattr(module, "_keep_in_fp32_modules_strict", ()) for module in model.modules())
    kept = [part for parts in lists for part in parts or ()]
    if lost := [name for name in _of_routers(runs)[1] if any(part in name for part in kept)]:
        if not _checkpoint_of(model):
            raise PolicyError(
                f"the selection bias {lost[0]} has been rounded to 16 bits, as model.to(bfloat16) "
                "does, and there is no checkpoint to restore it from. Load the model with "
                "from_pretrained(dtype=...), or accept it with bias_dtype: bfloat16 in the rule"
            )


def router(stored: dict[str, Stored], name: str, weight: Tensor, rule: Rule) -> Rounded | None:
    """A checkpoint that is all in fp32 was rounded on purpose, unless the rule asks for fp32."""
    mixed = any(each.dtype in ("BF16", "F16") for each in stored.values())
    wanted = rule.weight_dtype in _WIDE or (mixed and rule.weight_dtype == "keep")
    return _in_checkpoint(stored, name, weight) if wanted and rule.compute_dtype in _WIDE else None


def _of_routers(runs: list[Context]) -> tuple[dict[str, tuple[Tensor, Rule]], dict[str, Tensor]]:
    """Return the weights that have a rule, and the selection biases that look rounded."""
    routers, biases = {}, {}
    for run, found in [(each, found) for each in runs for found in each.found]:
        if found.site.role != "router" or found.rule is None:
            continue
        if (weight := run.kept(found.leaf)) is not None:
            routers[found.site.weight] = weight, found.rule
        name, bias = found.site.selection_bias, run.kept(found.bias_leaf)
        if name and bias is not None and selection_bias.warning(name, bias, found.rule):
            biases.update({} if bias.is_meta else {name: bias})
    return routers, biases


def _checkpoint_of(model: nn.Module) -> dict[str, Stored]:
    """That of the outermost module that names one, since the model may be a user's wrapper."""
    for module in model.modules():
        if name := vars(module).get("name_or_path"):
            revision = getattr(getattr(module, "config", None), "_commit_hash", None)
            return checkpoints.index_of(name, revision)
    return {}


def _in_checkpoint(stored: dict[str, Stored], name: str, tensor: Tensor) -> Rounded | None:
    """Loading renames and reshapes, so only the layer's number, the size and the values count."""
    layer = likeness(name, ())[0]
    for key, each in stored.items():
        if each.dtype == "F32" and math.prod(each.shape) == tensor.numel():
            if (own := likeness(key, ())[0]) == layer[len(layer) - len(own) :]:
                values = checkpoints.read(each, key)
                flipped = [values.T] if values.dim() == 2 and values.T.shape == tensor.shape else []
                for form in (values.view(tensor.shape), *flipped):
                    if _is_rounded(tensor, form):
                        return Rounded(name, tensor, form.contiguous())
    return None


def _frequencies(model: nn.Module, policy: Policy) -> Iterator[Rounded]:
    """Only under a rule for the body: other policies change nothing but their sites."""
    for path, module in model.named_modules():
        held = rotary.frequencies(module)
        if held and kernel_at(policy, plain_path(path)):
            for name, values in rotary.from_config(module).items():
                if name in held and _is_rounded(held[name], values):
                    yield Rounded(f"{path}.{name}", held[name], values, "config")


def _is_rounded(tensor: Tensor, values: Tensor) -> bool:
    own: Any = tensor.detach()
    if sharded.is_sharded(own):
        from torch.distributed.tensor import distribute_tensor

        parts = distribute_tensor(values, own.device_mesh, own.placements, src_data_rank=None)
        own, values = own.to_local(), parts.to_local()
    if own.is_meta or dispatcher.is_wrapper(own) or own.shape != values.shape:
        return False
    own, values = own.cpu(), values.cpu()
    rounded = (values.to(half).to(own.dtype) for half in dtypes.HALVES)
    return not torch.equal(own.float(), values) and any(torch.equal(own, r) for r in rounded)
