"""Ops, tensor subclasses, fake tensors, and the stacks of function and dispatch modes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeGuard, cast

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format as memory_format_of
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map

from fxprecision.aliases import Function

__all__ = ["memory_format_of", "statically_known_true", "tree_leaves", "tree_map"]

# torch declares defaults for `__torch_dispatch__`, but always passes all of its arguments.
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode

# Takes sizes, strides and a dtype, at a fifth of the cost of `torch.empty`.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# Whether autocast is on for any kind of device, without the cost of naming one.
any_autocast = torch._C._is_any_autocast_enabled

below_autograd = torch._C._AutoDispatchBelowAutograd

no_function_modes = torch._C.DisableTorchFunction

no_torch_function = torch._C._disabled_torch_function_impl

current_function_mode = torch.overrides._get_current_function_mode

function_modes = torch.overrides._get_current_function_mode_stack

_dispatch_modes, _function_modes = (
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
)

_is_tracing, _is_profiling = torch._C._is_tracing, torch._C._autograd._profiler_enabled

TRACED_TENSORS = (FakeTensor, FunctionalTensor)  # what a compiler runs a model on


def is_intercepted(own_modes: int = 0) -> bool:
    """Whether a mode, a tracer or the profiler expects to see the ops that are called."""
    others = _function_modes() > own_modes
    return bool(others or _dispatch_modes() or _is_tracing() or _is_profiling())


def has_dispatch_mode() -> bool:
    return _dispatch_modes() > 0


def is_proxying() -> bool:
    """Whether `make_fx` is recording a graph, which may be trained later."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


class ThreadsOwnMode(TorchDispatchMode):
    """A dispatch mode that threads can enter at once. torch's own sets flags that they share."""

    def __enter__(self) -> "ThreadsOwnMode":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def op_name(target: object) -> str | None:
    """Return `namespace::name` if `target` is a registered op."""
    if isinstance(target, torch._ops.OpOverload):
        return target.name().split(".")[0]
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name
    if isinstance(target, torch._library.custom_ops.CustomOpDef):
        return target._qualname
    return None


def op_arguments(name: str) -> list[str] | None:
    """Return the argument names of the op `namespace::name`, or None if there is no such op."""
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    if packet is None:
        return None
    return [argument.name for argument in getattr(packet, packet.overloads()[0])._schema.arguments]


def argument_types(overload: OpOverload) -> list[str]:
    return [str(argument.type) for argument in overload._schema.arguments]


def decomposition_of(op: OpOverload) -> Function | None:
    """Return the kernel of an op that torch writes in terms of others, on every device.

    The op's own `has_kernel_for_dispatch_key` also counts kernels that only a tracer can call.
    """
    key, has = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C._dispatch_has_kernel
    whole = has(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if whole else None


def is_higher_order(target: object) -> TypeGuard[torch._ops.HigherOrderOperator]:
    """Whether `target` is an op that takes functions, as `flex_attention` and `cond` do."""
    return isinstance(target, torch._ops.HigherOrderOperator)


# FlashAttention's backward pass on a CPU. It reads the result and each row's logsumexp.
cpu_attention_grad = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def wrapper_subclass(cls: type, like: Tensor, dtype: torch.dtype) -> Any:
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)  # type: ignore[arg-type]


def local_shard(tensor: Tensor) -> Tensor:
    """Return a DTensor's own shard, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass stands between this tensor and its values, as a quantised one does."""
    own = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return own and not is_fake(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor holds its own dense values, or is being traced for one that does."""
    return isinstance(tensor, TRACED_TENSORS) or not (is_wrapper(tensor) or tensor.is_nested)


def has_own_functions(value: object) -> bool:
    """Whether a tensor's subclass is yet to have its say in the torch call that it is given to."""
    own = getattr(type(value), "__torch_function__", no_torch_function)
    plain = type(value) is Tensor or own is no_torch_function
    return not plain and torch._C._is_torch_function_enabled()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def faking(tensors: list[Tensor]) -> contextlib.AbstractContextManager[object]:
    """Return the mode in which calls on these fake tensors run."""
    shards = [local_shard(tensor) for tensor in tensors]
    modes = (shard.fake_mode for shard in shards if isinstance(shard, FakeTensor))
    return next(modes, contextlib.nullcontext())


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute on real tensors in the middle of a compilation."""
    with unset_fake_temporarily(), _python_dispatch._disable_current_modes(), torch.no_grad():
        yield


def size_hint(size: int | torch.SymInt) -> int | str:
    """Return a size's present value with no guard on it, or its formula if it has none."""
    if not isinstance(size, torch.SymInt):
        return size
    return cast(int, size.node.hint) if size.node.has_hint() else str(size)
