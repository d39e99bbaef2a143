"""Changes to other projects' objects, and to a model for the length of a block."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch import nn

from fxprecision._torch.dynamo_hints import inline_only
from fxprecision.aliases import Args, Function, Kwargs


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of this one object. If someone else sets it meanwhile, theirs stays."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            del vars(owner)[name]
            vars(owner).update(before)


def _around(method: Function, around: Function) -> Function:
    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> object:
        return around(method, *args, **kwargs)

    return call


def wrapped(owner: object, name: str, around: Function) -> contextlib.AbstractContextManager[None]:
    """Have `around` called in a method's place, with the method as its first argument."""
    return replaced(owner, name, _around(getattr(owner, name), around))


@functools.cache
def patch(owner: object, name: str, around: Function) -> None:
    """As `wrapped`, but for good, and only once. On a class, `around` also gets the `self`."""
    setattr(owner, name, _around(getattr(owner, name), around))


@contextlib.contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Give each module its own `training` back, which `model.train` would make all the same."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def around_each_forward(
    model: nn.Module, enter: Callable[[str, Args, Kwargs], None], leave: Callable[[object], None]
) -> Iterator[None]:
    """In this thread, give `enter` each module's path and arguments, and `leave` its output."""
    thread = threading.get_ident()

    def before(path: str, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if threading.get_ident() == thread:
            enter(path, args, kwargs)

    def after(module: nn.Module, args: Args, output: object) -> None:
        if threading.get_ident() == thread:
            leave(output)

    inline_only(before, after)
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
                hook = functools.partial(before, path)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after, prepend=True))
        yield
