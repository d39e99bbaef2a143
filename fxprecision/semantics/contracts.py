"""Which arguments of a call fall short of its contract, and reaching contracts' functions."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from fxprecision import events, serialization
from fxprecision._torch import dispatcher, dynamo_hints
from fxprecision.aliases import Function
from fxprecision.errors import PolicyError, first_line, suggest
from fxprecision.ir import dtypes
from fxprecision.policy.model import Contract, Policy
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call
from fxprecision.serialization import old_names


class Intercepted(NamedTuple):
    """A function's parameters, and what serves its calls outside any bound model."""

    names: list[str]
    everywhere: list[Function]


intercepted: dict[str, Intercepted] = {}  # by the name of its calls, `module::function`
missing: dict[str, str] = {}  # why a function could not be found


def intercept(name: str) -> None:
    """Import the function `module::function`, and put a stand-in wherever a module names it.

    That hands the call to the running policy, as one torch call, if it has a contract for it.
    Otherwise it calls the function and does nothing else.
    """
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


def _stand_in(function: Function, name: str, everywhere: list[Function]) -> Function:
    def direct(*args: object, **kwargs: object) -> Any:
        return function(*args, **kwargs)

    @functools.wraps(function)
    def stand_in(*args: object, **kwargs: object) -> Any:
        mode = dispatcher.current_function_mode()
        if name not in getattr(mode, "op_contracts", ()):
            return everywhere[0](direct, args, kwargs) if everywhere else function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            events.contract_calls.emit(name)
        return mode.call_function(direct, args, kwargs)

    direct._fxprecision_call = name  # type: ignore[attr-defined]
    stand_in._fxprecision_names = (name, *getattr(function, "_fxprecision_names", ()))  # type: ignore[attr-defined]
    dynamo_hints.pass_through(direct, stand_in)
    return stand_in


__getattr__ = old_names.forwarder(__name__)


@serialization.stored
class OpContract(NamedTuple):
    """A contract, with the argument names of its op."""

    contract: Contract
    names: tuple[str, ...]


class Mismatch(NamedTuple):
    argument: str
    value: Any
    held: torch.dtype
    wanted: torch.dtype


def intercept_functions(policy: Policy) -> None:
    """Import the functions that contracts name, so that `by_op` holds those too."""
    for contract in policy.contracts:
        if contract.is_function:
            intercept(contract.op)


def call_name(contract: Contract) -> str:
    return contract.op.removeprefix("aten::")


def _parameters(contract: Contract) -> list[str] | None:
    if not contract.is_function:
        return dispatcher.op_arguments(contract.op)
    return intercepted[contract.op].names if contract.op in intercepted else None


def unmet(policy: Policy, met: Collection[str], why: str) -> dict[Contract, str]:
    """Return a warning for each contract whose call is not among `met`.

    `why` is the reason for an op or function that does exist.
    """
    found = {}
    for contract in (each for each in policy.contracts if call_name(each) not in met):
        reason = why
        if contract.op in missing and contract.is_function:
            reason = f"it cannot be imported ({missing[contract.op]})"
        elif not contract.is_function and _parameters(contract) is None:
            reason = "no such op is registered; a Python function goes under 'function'"
        found[contract] = f"{contract.where}: the contract never met {contract.name()}: {reason}"
    return found


def warnings_for(lines: dict[Contract, str]) -> list[str]:
    """Return those lines as warnings, or raise for the first of a strict contract."""
    for contract, line in lines.items():
        if contract.on_mismatch == "error":
            raise PolicyError(line)
    return list(lines.values())


def by_op(policy: Policy) -> dict[str, OpContract]:
    """Return the contracts whose ops exist in this process, by the name of their calls."""
    found = {}
    for contract in policy.contracts:
        if (names := _parameters(contract)) is None:
            continue
        for name, wanted in contract.arguments:
            for word in (name, wanted[5:]) if wanted.startswith("like:") else (name,):
                if word not in names:
                    problem = f"{contract.name()} has no argument {word!r}; {suggest(word, names)}"
                    raise PolicyError(f"{contract.where}: {problem}")
        found[call_name(contract)] = OpContract(contract, tuple(names))
    return found


def value_of(op: OpContract, call: Call, name: str) -> Any:
    return calls.argument(call, op.names.index(name), name)


def mismatches(op: OpContract, call: Call, tensor_of: calls.TensorOf) -> list[Mismatch]:
    """Return what must be cast, or raise if the contract forbids casting. `None` is left alone."""
    contract, found = op.contract, []
    stated = dict(contract.arguments)
    for name, _ in contract.arguments:
        value, source = value_of(op, call, name), name
        while stated.get(source, "").startswith("like:"):
            source = stated[source][5:]
        tensor, like = tensor_of(value), tensor_of(value_of(op, call, source))
        if tensor is None or (source not in stated and like is None):
            continue
        wanted = dtypes.BY_NAME[stated[source]] if source in stated else like.dtype  # type: ignore
        if tensor.dtype == wanted:
            continue
        floats = tensor.is_floating_point() and wanted.is_floating_point
        if contract.on_mismatch == "error" or not floats:
            raise PolicyError(
                f"{contract.where}: {contract.name()} needs {name!r} in {dtypes.name(wanted)}, "
                f"but it is {dtypes.name(tensor.dtype)}"
            )
        found.append(Mismatch(name, value, tensor.dtype, wanted))
    return found


def replaced(op: OpContract, call: Call, name: str, value: object) -> Call:
    """Return `call` with another value for one argument."""
    i = op.names.index(name)
    if i < len(call.args):
        return Call(call.name, (*call.args[:i], value, *call.args[i + 1 :]), call.kwargs)
    return Call(call.name, call.args, {**call.kwargs, name: value})
