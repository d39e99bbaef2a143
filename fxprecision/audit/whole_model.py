"""Running a whole model under a policy or in fp32, and noting its logits and experts."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision._torch import dispatcher, patches
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Kwargs
from fxprecision.binding.runtime import wrapper
from fxprecision.ir import dtypes
from fxprecision.replay.routing import record_routing
from fxprecision.tracing import recording


class Run(NamedTuple):
    logits: Tensor
    ids: Tensor | None  # as `record_routing` gives them, where it can


class InFloat32(dispatcher.TorchDispatchMode):
    """Run a half model in fp32. Each op widens what it reads, so no fp32 copy outlives it."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args, kwargs: Kwargs
    ) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        if func is torch.ops.aten.embedding.default:  # it reads a few rows of a large table
            return _widened(func(*args, **kwargs))
        kept = int(func.overloadpacket.__name__.endswith("_"))  # what it writes to
        rest, kwargs = dispatcher.tree_map(_widened, (args[kept:], kwargs))
        return func(*args[:kept], *rest, **kwargs)


def _widened(value: object) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in dtypes.HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in dtypes.HALVES else value


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Turn `InFloat32` on for a model.

    peft's LoRA on a parameter parametrizes it in each call, which must not change its dtype. So
    such a parameter is widened for the length of that call.
    """
    wrappers: Any = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", ())
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, wrappers):
                weight = module.get_param()
                narrow = functools.partial(_store, weight, weight.data)
                widen = functools.partial(_store, weight, None)
                stack.callback(narrow)
                stack.enter_context(module.register_forward_pre_hook(widen))
                stack.enter_context(module.register_forward_hook(narrow))
        with InFloat32():
            yield


def _store(weight: Tensor, values: Tensor | None, *_: object) -> None:
    weight.data = _widened(weight.data) if values is None else values


@contextlib.contextmanager
def eagerly_under(model: nn.Module, planned: wrapper.Planned) -> Iterator[None]:
    with wrapper.installed(model, planned), patches.stance_of_this_thread("force_eager"):
        yield


def logits_in(output: object, widths: set[int]) -> Any:
    leaves = dispatcher.tree_leaves(getattr(output, "logits", output))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
    return next((tensor for tensor in tensors if tensor.shape[-1] in widths), None)


def run(
    model: nn.Module,
    inputs: recording.Inputs,
    planned: wrapper.Planned,
    widths: set[int],
    wide: bool = False,
) -> Run:
    """`widths` are the sizes of the model's heads."""

    def attempt(records: bool) -> Run:
        with (
            recording.rehearsal(model, inputs) as (args, kwargs),
            eagerly_under(model, planned),
            record_routing(model) if records else contextlib.nullcontext() as routing,
            in_float32(model) if wide else contextlib.nullcontext(),
        ):
            logits = logits_in(model(*args, **kwargs), widths)
        return Run(logits, None if routing is None else routing.ids)

    try:
        return attempt(records=True)
    except ValueError:  # it has no routers, or their choices do not make one tensor
        return attempt(records=False)


def other_experts(ids: Tensor, reference: Tensor) -> Tensor:
    """Return, as [tokens, routers], where two recordings choose different sets."""
    return (ids.sort().values != reference.sort().values).any(-1).flatten(0, 1)
