"""What a module's own code could do on a branch that no recorded run took."""

import dis
import inspect
import types
from typing import Any

from torch import nn

from fxprecision import torch_private

_INDIRECT = {"parameters", "named_parameters", "children", "modules", "getattr", "_modules"}


def _words(code: types.CodeType) -> set[str]:
    words = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            words |= _words(constant)
        elif isinstance(constant, str) and " " not in constant:
            words.update(constant.split("."))
    return words


def _only_calls(code: types.CodeType, name: str) -> bool:
    """Whether each mention of `name` is a call such as `self.name(x)`."""
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType) and not _only_calls(each.argval, name):
            return False
        if isinstance(each.argval, str) and name in each.argval.split("."):
            if each.opname != "LOAD_METHOD" and "NULL|self" not in each.argrepr:
                return False
    return True


def _closed_over(function: Any) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a cell that is still empty
        return []


def may_reach(module: nn.Module, below: list[nn.Module], holder: str, but_calls: bool) -> bool:
    """Whether `forward`, or code that it names, mentions the submodule called `holder`.

    `below` are the modules on the way there, whose other methods `forward` may call. With
    `but_calls`, merely calling the submodule does not count.
    """
    pending: list[Any] = [vars(module).get("forward", type(module).forward)]
    seen: set[Any] = set()
    while pending:
        function = pending.pop()
        function = getattr(function, "fget", getattr(function, "func", function))
        function = getattr(function, "__func__", function)
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        pending += [getattr(function, "__wrapped__", None), *_closed_over(function)]
        if not torch_private.is_users(function.__code__):
            continue
        words = _words(function.__code__)
        if holder in words and not (but_calls and _only_calls(function.__code__, holder)):
            return True
        if but_calls and words & _INDIRECT:
            return True
        for word in words - {"forward"}:
            pending += [function.__globals__.get(word), vars(module).get(word)]
            pending += [inspect.getattr_static(type(each), word, None) for each in (module, *below)]
    return False


def straight_lines(module: nn.Module) -> set[tuple[str, int]]:
    """Return the file and number of each line of `forward`, unless it or a helper may branch."""
    forward = inspect.unwrap(type(module).forward)
    code = getattr(forward, "__code__", None)
    if code is None or any(each.is_jump_target for each in dis.get_instructions(code)):
        return set()
    for word in code.co_names:
        own = inspect.getattr_static(type(module), word, None) or vars(module).get(word)
        for named in (own, forward.__globals__.get(word)):
            if inspect.isfunction(named) and torch_private.is_users(named.__code__):
                return set()
    return {(code.co_filename, line) for _, line in dis.findlinestarts(code)}
