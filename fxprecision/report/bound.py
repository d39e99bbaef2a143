"""Finding what `apply` has left on a model.

The compiler and the tracer need to know that, and `apply` is built on them. So the lookups are
here, below all three. `runtime.wrapper.Binding` and `runtime.sites.BoundSite` are what they find.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxprecision import torch_private
from fxprecision.policy.model import Policy

ATTRIBUTE = "_fxprecision_binding"


class _Thread(threading.local):
    unbound = False


thread = _Thread()


def bindings_in(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    """Return each module of `model` that has an active binding, with that binding."""
    found = [(module, vars(module).get(ATTRIBUTE)) for module in model.modules()]
    return [(module, binding) for module, binding in found if binding and binding.active]


def sites_in(model: nn.Module) -> list[Any]:
    """Return each bound site once."""
    return list({id(s): s for _, binding in bindings_in(model) for s in binding.sites}.values())


def weights_in(model: nn.Module) -> dict[int, Any]:
    """Return each bound site by the id of its weight, those without a rule too."""
    return {
        id(torch_private.own_tensor(*owner)): site
        for module, binding in bindings_in(model)
        for i, site in enumerate(binding.sites)
        if (owner := binding.owners(module, i)[0]) is not None
    }


def policy_of(model: nn.Module) -> Policy | None:
    return next((binding.policy for _, binding in bindings_in(model)), None)


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Let this thread's eager code run as it is written, for the length of a block."""
    before, thread.unbound = thread.unbound, True
    try:
        yield
    finally:
        thread.unbound = before
