"""Making a plain Python function that a contract names look like one torch call.

Every module's name for the function is pointed at a stand-in. That hands the call to the running
policy if it has a contract for it, and otherwise calls the function and does nothing else.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fxprecision import events, torch_private
from fxprecision.errors import first_line


class Intercepted(NamedTuple):
    """A function's parameters, and what serves its calls outside any bound model."""

    names: list[str]
    everywhere: list[Callable[..., Any]]


intercepted: dict[str, Intercepted] = {}  # by the name of its calls, `module::function`
missing: dict[str, str] = {}  # why a function could not be found


def intercept(name: str) -> None:
    """Import the function `module::function`, and put a stand-in wherever a module names it."""
    try:
        found = pkgutil.resolve_name(name.replace("::", ":"))
        parameters = list(inspect.signature(found).parameters)
    except Exception as error:  # the package's own code
        missing[name] = first_line(error)
        return
    missing.pop(name, None)
    if name in getattr(found, "_fxprecision_names", ()):
        return
    intercepted[name] = Intercepted(parameters, [])
    stand_in = _stand_in(found, name, intercepted[name].everywhere)
    for module in list(sys.modules.values()):
        names = vars(module) if inspect.ismodule(module) else {}
        names.update({key: stand_in for key, value in list(names.items()) if value is found})


def _stand_in(function: Any, name: str, everywhere: list[Callable[..., Any]]) -> Any:
    def direct(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        mode = torch_private.current_function_mode()
        if name not in getattr(mode, "op_contracts", ()):
            return everywhere[0](direct, args, kwargs) if everywhere else function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            events.contract_calls.emit(name)
        return mode.call_function(direct, args, kwargs)

    direct._fxprecision_call = name  # type: ignore[attr-defined]
    stand_in._fxprecision_names = (name, *getattr(function, "_fxprecision_names", ()))  # type: ignore[attr-defined]
    torch_private.pass_through(direct, stand_in)
    return stand_in
