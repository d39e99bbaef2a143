"""`torch.compile(model, backend="fxprecision").generate()`, and the model's other methods.

torch hands such a call to the model itself, where no backend sees it. So the model is bound for the
length of the call, from the moment that the method calls it.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from types import MethodType
from typing import Any, cast

from torch import nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.binding.applying import Handle, Prepared
from fxprecision.errors import warn
from fxprecision.policy.model import resolve
from fxprecision.report.bound import policy_of
from fxprecision.tracing import recording

# For each wrapper: its model's weights as they were, and the binding that was prepared for them.
_prepared = weakref.WeakKeyDictionary[nn.Module, tuple[object, Prepared]]()

_running: dict[nn.Module, tuple[contextlib.ExitStack, list[Handle], int]] = {}
_lock = threading.Lock()


def under_the_policy(wrapper: nn.Module, options: Kwargs, method: MethodType) -> Function:
    model = cast(nn.Module, method.__self__)
    if policy_of(model) is not None and model not in _running:
        return method

    @functools.wraps(method)
    def call(*arguments: object, **named: object) -> Any:
        with _shared_by_threads(model) as (stack, handles, is_first):

            def bind(args: Args, kwargs: Kwargs) -> None:
                handles.append(stack.enter_context(_ready(wrapper, options, args, kwargs).bind()))

            if is_first:
                stack.enter_context(nn_modules.before_next_call(model, bind))
            result = method(*arguments, **named)
        if not handles and method.__name__.startswith("generate"):
            message = f"{method.__name__}() has run outside the policy; fxprecision.apply covers it"
            warn(message)
        return result

    return call


@contextlib.contextmanager
def _shared_by_threads(
    model: nn.Module,
) -> Iterator[tuple[contextlib.ExitStack, list[Handle], bool]]:
    """The binding stays on until the last of the calls that overlap has returned."""
    with _lock:
        stack, handles, calls = _running.get(model, (contextlib.ExitStack(), [], 0))
        _running[model] = stack, handles, calls + 1
    try:
        yield stack, handles, not calls
    finally:
        with _lock:
            calls = _running.pop(model)[2] - 1
            if calls:
                _running[model] = stack, handles, calls
            else:
                stack.close()


def _ready(wrapper: nn.Module, options: Kwargs, args: Args, kwargs: Kwargs) -> Prepared:
    model, policy = nn_modules.uncompiled(wrapper), resolve(options.get("policy"))
    form = policy, [(id(p), p.dtype, p.device) for p in model.parameters()]
    if wrapper not in _prepared or _prepared[wrapper][0] != form:
        takes_text = getattr(model, "main_input_name", "") == "input_ids"
        given = ((), None) if takes_text else (args, kwargs)
        inputs = recording.example_inputs(model, *given)
        _prepared[wrapper] = form, Prepared(model, inputs, policy, convert=False)
    return _prepared[wrapper][1]
