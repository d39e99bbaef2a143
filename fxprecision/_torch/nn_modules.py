"""The insides of `nn.Module`, and of the wrappers that are put around a model."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import Tensor, nn

from fxprecision.aliases import Args, Function, Kwargs, PreTrainedModel


def own_tensor(module: nn.Module, name: str) -> Any:
    """`getattr`, at a fraction of its cost for a parameter; None if there is no such thing."""
    found = module._parameters.get(name)
    return getattr(module, name, None) if found is None else found


def child_of(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules.get(name)


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`'s wrapper, DDP's and DeepSpeed's."""
    while True:
        if isinstance(model, torch._dynamo.eval_frame.OptimizedModule):
            model = model._orig_mod
        elif isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__):
            model = model.module  # type: ignore[assignment]
        else:
            return model


def compiles_only_decoding(model: nn.Module) -> bool:
    """Whether transformers' `generate` has compiled this model for itself."""
    return "_compiled_call" in vars(model) and model._compiled_call_impl is None


@contextlib.contextmanager
def before_next_call(model: nn.Module, prepare: Callable[[Args, Kwargs], None]) -> Iterator[None]:
    """Give `prepare` the next call's arguments. Unlike a hook, it may swap `forward`."""
    own, lock, preparing = model._compiled_call_impl, threading.RLock(), list[bool]()

    def first(*args: object, **kwargs: object) -> Any:
        with lock:  # other threads wait, and `prepare` may itself call the model
            if not preparing:
                preparing.append(True)
                prepare(args, kwargs)
                model._compiled_call_impl = own
        return (own or model._call_impl)(*args, **kwargs)

    model._compiled_call_impl = first
    try:
        yield
    finally:
        if model._compiled_call_impl is first:
            model._compiled_call_impl = own


def without_peft(model: PreTrainedModel) -> PreTrainedModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def plain_call(module: nn.Module) -> Function:
    """Return what calling a module does if it is not compiled: its hooks and its `forward`."""
    return module._call_impl


def set_call(module: nn.Module, call: Function | None) -> None:
    """Have a module run `call` in the place of that, as `nn.Module.compile` does."""
    module._compiled_call_impl = call


@contextlib.contextmanager
def cast_for_a_while(model: nn.Module, tensors: list[Tensor], dtype: torch.dtype) -> Iterator[None]:
    """Put casts in the place of some parameters and buffers. Gradients reach the originals."""
    casts = {id(tensor): _cast(tensor, dtype) for tensor in tensors}
    tables: list[Any] = [table for m in model.modules() for table in (m._parameters, m._buffers)]
    places = [(t, name, own) for t in tables for name, own in t.items() if id(own) in casts]
    try:
        for table, name, own in places:
            table[name] = casts[id(own)]
        yield
    finally:
        for table, name, own in places:
            table[name] = own


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast: Any = tensor.to(dtype)
    if isinstance(tensor, nn.Parameter) and not cast.requires_grad:
        return nn.Parameter(cast, requires_grad=False)
    cast._is_param = isinstance(tensor, nn.Parameter)  # `isinstance` goes by this
    return cast
