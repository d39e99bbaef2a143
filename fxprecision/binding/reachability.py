"""Whether a module's code names a site's module, and so might read its weight on any branch.

The module that holds a weight and its parent are always wrapped. Wrapping every module above them
too would put each decoder layer under the scope, which costs a decode step more than all else
that `apply` does. So one of those is wrapped if an example run saw it read the weight, or if its
code names the way there. A wrong yes costs only time, and `watch` finds a wrong no.
"""

import inspect
import types
from typing import Any

from torch import nn

from fxprecision import torch_private


def _names(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names(constant)
        elif isinstance(constant, str) and " " not in constant:
            names.update(constant.split("."))
    return names


def _closed_over(function: Any) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a cell that is still empty
        return []


def may_reach(module: nn.Module, below: list[nn.Module], holder: str) -> bool:
    """Whether `forward`, or a function that it names, mentions the submodule called `holder`.

    `below` are the modules on the way there, whose other methods `forward` may call.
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
        names = _names(function.__code__)
        if holder in names:
            return True
        for name in names - {"forward"}:
            pending += [function.__globals__.get(name), vars(module).get(name)]
            pending += [inspect.getattr_static(type(each), name, None) for each in (module, *below)]
    return False
