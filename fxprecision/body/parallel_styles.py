"""The two of transformers' parallel styles that add floats across ranks, without that sum.

Each is patched for the process, and is transformers' own for a model that is not bound.
"""

import sys
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxprecision._torch import distributed, dynamo_hints
from fxprecision.aliases import Function
from fxprecision.body import token_marks
from fxprecision.body.findings import can_read
from fxprecision.ops import sharded
from fxprecision.patching import patch

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh

_FEW = 64  # tokens. For a GPU, sending their empty rows costs less than waiting to count them


def _on_local_tensors(original: Function, style: object, module: nn.Module) -> bool:
    """Without gradients a row-parallel layer all-reduces by hand. Its DTensor path is ours."""
    weight: Any = getattr(module, "weight", None)
    if getattr(module, "_hf_quantized_needs_local_tp", False) or not sharded.is_sharded(weight):
        return original(style, module)
    turned = any([placement.is_shard(0) for placement in weight.placements])  # noqa: C419
    return not turned and token_marks.active() is None and original(style, module)


def _shared(tensor: Tensor, mesh: "DeviceMesh") -> Tensor:
    """Every rank holds this tensor, and computes only a part of its gradient."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    placed = DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)
    return placed.to_local(grad_placements=[Partial()])


def _experts_apart(
    original: Function, style: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Expert parallelism on a batch that all ranks hold: [tokens, H], and twice [tokens, k].

    Each rank runs its own experts, and sends every rank a share of the columns of their rows. That
    rank adds a token's k rows as one device does, and the columns are then gathered.
    """
    if token_marks.active() is None:
        return original(style, hidden_states, ids, weights)
    from torch.distributed.tensor import DTensor, Shard

    mesh, experts, (tokens, k) = style.ep_mesh, style.num_local_experts, ids.shape
    ranks, rank, size = mesh.size(), mesh.get_local_rank(), hidden_states.shape[1]
    owners = ids.flatten() // experts
    if can_read(ids) and (ids.is_cpu or tokens > _FEW):
        order, counts = owners.argsort(stable=True), owners.bincount(minlength=ranks).tolist()
        # Experts need a row to run on, even if it is another rank's.
        pairs, places = order.split(counts)[rank] if counts[rank] else order[:1], order.argsort()
    else:  # static shapes: every pair has a row from every rank
        pairs, counts = torch.arange(tokens * k, device=ids.device), [tokens * k] * ranks
        places = owners * (tokens * k) + pairs
    local = (ids.flatten() % experts).where(owners == rank, experts)[pairs, None]
    x = _shared(hidden_states, mesh)[pairs // k]
    rows = style.experts_forward(x, local, torch.ones_like(local, dtype=x.dtype))[: counts[rank]]
    width = -(-size // ranks)
    rows = F.pad(rows, (0, width * ranks - size)) if size % ranks else rows
    rows = rows.view(-1, ranks, width).transpose(0, 1).reshape(-1, width).contiguous()
    rows = distributed.all_to_all(rows, counts, [counts[rank]] * ranks, mesh.get_group())
    terms = rows[places].view(tokens, k, width) * _shared(weights, mesh)[..., None]
    columns = DTensor.from_local(terms.sum(1).to(rows.dtype), mesh, [Shard(1)], run_check=False)
    return columns.full_tensor()[:, :size]


def cover() -> None:
    """Patch the styles that transformers has loaded. Any other sum across ranks is a finding."""
    for file, kind, method, around in (
        ("tensor_parallel", "RowwiseParallel", "should_use_local_tensors", _on_local_tensors),
        ("expert_parallel", "AllReduceEP", "__call__", _experts_apart),
    ):
        style = getattr(sys.modules.get(f"transformers.distributed.{file}"), kind, None)
        if style is not None and method in vars(style):
            patch(style, method, around)


dynamo_hints.pass_through(_on_local_tensors)
