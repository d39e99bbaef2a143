"""What a module's code could do on a branch that no example run took.

The safe answer is "anything": put every module above a weight under the scope. But that adds a
tenth or more to a decode step. So the scope is left off only where the code object shows that it
is not needed, and in any doubt it stays on. `watch` relies on none of this.
"""

import dis
import hashlib
import inspect
import types

from torch import nn

from fxprecision._torch import dynamo_hints
from fxprecision.aliases import Function

_INDIRECT = {"parameters", "named_parameters", "children", "modules", "getattr", "_modules"}


def _names(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names(constant)
        elif isinstance(constant, str) and " " not in constant:
            names.update(constant.split("."))
    return names


def _only_calls(code: types.CodeType, name: str) -> bool:
    """Whether each mention of `name` is a call such as `self.name(x)`."""
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType) and not _only_calls(each.argval, name):
            return False
        if isinstance(each.argval, str) and name in each.argval.split("."):
            if each.opname != "LOAD_METHOD" and "NULL|self" not in each.argrepr:
                return False
    return True


def _closed_over(function: Function) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a cell that is still empty
        return []


def may_reach(module: nn.Module, below: list[nn.Module], holder: str, but_calls: bool) -> bool:
    """Whether `forward`, or a function that it names, mentions the submodule called `holder`.

    `below` are the modules on the way there, whose other methods `forward` may call. With
    `but_calls`, merely calling the submodule does not count.
    """
    pending: list[object] = [vars(module).get("forward", type(module).forward)]
    seen: set[Function] = set()
    # As `inspect.getattr_static` finds them, which for each name would take a fifth of `apply`.
    classes = [
        {name: value for base in type(each).__mro__[::-1] for name, value in vars(base).items()}
        for each in (module, *below)
    ]
    while pending:
        function = pending.pop()
        function = getattr(function, "fget", getattr(function, "func", function))
        function = getattr(function, "__func__", function)
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        pending += [getattr(function, "__wrapped__", None), *_closed_over(function)]
        if not dynamo_hints.is_users(function.__code__):
            continue
        names = _names(function.__code__)
        if holder in names and not (but_calls and _only_calls(function.__code__, holder)):
            return True
        if but_calls and names & _INDIRECT:
            return True
        for name in names - {"forward"}:
            pending += [function.__globals__.get(name), vars(module).get(name)]
            pending += [each[name] for each in classes if name in each]
    return False


def without_branches(module: nn.Module) -> types.CodeType | None:
    """Return the code of `forward`, unless it may branch or names a function of the user's."""
    forward = getattr(module.forward, "__func__", None)
    forward = forward and inspect.unwrap(forward)
    code = getattr(forward, "__code__", None)
    if code is None or any(each.is_jump_target for each in dis.get_instructions(code)):
        return None
    for name in code.co_names:
        own = inspect.getattr_static(type(module), name, None) or vars(module).get(name)
        for named in (own, forward.__globals__.get(name)):  # type: ignore[union-attr]
            if inspect.isfunction(named) and dynamo_hints.is_users(named.__code__):
                return None
    return code


def digest(code: types.CodeType | None) -> str:
    """Name what a function does. Comments, line numbers and the file's name do not count."""
    parts = code and (code.co_code, code.co_names, code.co_consts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
