"""Binding a model that is sharded among ranks, which must all come to the same decisions."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fxprecision._torch import distributed
from fxprecision.binding.runtime.wrapper import Planned
from fxprecision.body import sharding
from fxprecision.errors import PolicyError
from fxprecision.kernels.gpu.tiles import FEW_ROWS
from fxprecision.ops import sharded
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.report.sites import Finding

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

T = TypeVar("T")
Cuts = list[tuple["DTensor", "Sequence[Placement]"]]  # weights, and the placements that they had
_EAGER_EXPERTS = (
    "one device adds their outputs in 16 bits, and expert parallelism in fp32; load both sides "
    'with experts_implementation="grouped_mm"'
)
_ever_turned = WeakIdKeyDictionary()


def from_all(model: nn.Module, value: T) -> dict[int, T]:
    """Return the `value` of each rank that holds a part of the model. They must all call this.

    Other ranks of the job need not: a sampler may live on a few of them.
    """
    weights: list[Any] = [p for p in model.parameters() if sharded.is_sharded(p)]
    found = {dist.get_rank() if weights else 0: value}
    for mesh in dict.fromkeys(weight.device_mesh for weight in weights):
        for group in mesh.get_all_groups():
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, found, group)
            found = {rank: each for part in parts for rank, each in part.items()}
    return dict(sorted(found.items()))


def first_of_any(model: nn.Module, value: T | None) -> T | None:
    return next((each for each in from_all(model, value).values() if each is not None), None)


def check_policies(model: nn.Module, fingerprint: str) -> None:
    every = from_all(model, fingerprint)
    if len(set(every.values())) > 1:
        listed = ", ".join(f"rank {rank} has {each}" for rank, each in every.items())
        raise PolicyError(f"the ranks that share this model must have one policy, but {listed}")


def findings_in(planned: Planned) -> list[Finding]:
    return [
        Finding(binding.body.path, "its eager experts", _EAGER_EXPERTS)
        for module, binding in planned
        if binding.body and binding.body.kernel and getattr(module, "_is_expert_parallel", False)
        if getattr(module.config, "_experts_implementation", None) == "eager"
    ]


def thin_heads(run: Context) -> list[str]:
    """Return a line for each head whose shards a GPU sums in another order than the whole."""
    heads = [found for found in run.found if found.site.role == "lm_head"]
    # As the GEMM got them, which is after FSDP has gathered its part.
    weights: dict[str, Any] = {found.site.weight: nodes.value_of(found.leaf) for found in heads}
    return [
        f"{name} has at most {FEW_ROWS} rows on this rank, so its bits differ from one device's; "
        "shard it among fewer ranks"
        for name, weight in weights.items()
        if sharded.is_sharded(weight) and weight.is_cuda
        if len(weight.to_local()) <= FEW_ROWS < len(weight)
    ]


def turn_weights(model: nn.Module, planned: Planned) -> Cuts:
    """Cut each row-parallel layer's weight along its output, so that no call has to move it."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    cuts: Cuts = []
    for module, binding in planned:
        in_body = binding.body and binding.body.kernel and not binding.sites
        if not (in_body and isinstance(module, nn.Linear)) or distributed.is_managed_by_fsdp(
            module
        ):
            continue
        weight: Any = module.weight
        if not sharded.is_sharded(weight) or uses[id(weight)] != 1:
            continue
        if tuple(placements := sharding.by_output(weight)) != weight.placements:
            cuts.append((weight, weight.placements))
            _place(placements, weight, weight.grad)
            _ever_turned[weight] = True
            _follow_optimizers()
    return cuts


def turn_back(cuts: Cuts) -> None:
    while cuts:
        weight, placements = cuts.pop()
        _place(placements, weight, weight.grad)


@torch.no_grad()
def _place(placements: "Sequence[Placement]", *tensors: Any) -> None:
    for tensor in tensors:
        if sharded.is_sharded(tensor) and tensor.placements != tuple(placements):
            distributed.take_over(tensor, tensor.redistribute(placements=placements))


@functools.cache
def _follow_optimizers() -> None:
    """A fused optimizer would update a copy of a state that is cut otherwise than its weight."""

    def place_states(optimizer: Optimizer, *_: object) -> None:
        for weight, state in optimizer.state.items():
            if weight in _ever_turned:
                alike = [t for t in state.values() if getattr(t, "shape", None) == weight.shape]
                _place(weight.placements, *alike)  # type: ignore[attr-defined]

    register_optimizer_step_pre_hook(place_states)
