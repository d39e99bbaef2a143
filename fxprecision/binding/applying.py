"""`apply`, for a model or for a trainer, and `enforce`, for the code around it."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from fxprecision.binding import handle
from fxprecision.binding.handle import Handle
from fxprecision.binding.runtime import scope
from fxprecision.binding.runtime.memory import Memory
from fxprecision.policy.model import PolicySource
from fxprecision.report.bound import bindings_in


def apply(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: "PolicySource | None" = None,
    convert_weights: bool = False,
    replay: bool = False,
) -> Handle:
    """Bind a policy to a model, so that it holds in eager code and under any compile backend.

    The model is run on the example inputs to find its routers and heads. An earlier binding is
    replaced. On an error nothing changes.

    Args:
        model: A `torch.nn.Module`, or a transformers or TRL trainer, all of whose models are bound.
        args: Positional example inputs, as a tuple. A Hugging Face text model needs none.
        kwargs: Keyword example inputs.
        policy: A preset's name, a YAML or JSON file, a dict or a `Policy`. The default is
            `$FXPRECISION_POLICY`, or else "accurate".
        convert_weights: Store each site's weight in its rule's `weight_dtype`.
        replay: For TRL's GRPO and RLOO trainers: record each rollout's experts, and use them in
            the policy model's passes over that rollout.

    Returns:
        A handle with the `report` of sites. Its `remove()` takes the policy off.

    Raises:
        PolicyError: If the policy cannot be read, or cannot be honoured on this model.
        ValueError: If the model needs example inputs, and none are given, or `replay` cannot be
            honoured.

    Warns:
        PrecisionWarning: For each site, or likely site, that is left as it is.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> x = torch.randn(2, 64).bfloat16()
        >>> with fxprecision.apply(model, (x,)):
        ...     model(x).dtype
        torch.float32
    """
    trainers = sys.modules.get("transformers.trainer")
    if trainers is not None and isinstance(model, trainers.Trainer):
        from fxprecision.engines.trainers.binding import bind_trainer

        return bind_trainer(model, args, kwargs, policy, convert_weights, replay)
    if replay:
        raise ValueError(
            "replay=True needs a trainer; with a model, use record_routing and replay_routing"
        )
    return handle.bind(model, args, kwargs, policy, convert_weights)


@contextlib.contextmanager
def enforce(model: nn.Module) -> Iterator[None]:
    """Hold a bound model's policy in code outside it too, for this thread and a `with` block.

    That is for a fused loss which is handed `lm_head.weight`, such as Liger's. Each matmul of a
    site's weight then runs under the site's rule, also in a backward pass after the block.

    Args:
        model: A module that `apply` has bound.

    Raises:
        ValueError: If the model is not bound.

    Warns:
        PrecisionWarning: If a site's weight goes to a kernel that is no torch op.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> x = torch.randn(2, 64).bfloat16()
        >>> with fxprecision.apply(model, (x,)), fxprecision.enforce(model):
        ...     (x @ model.lm_head.weight.T).dtype
        torch.float32
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if not (bound := bindings_in(model)):
        raise ValueError("the model is not bound; call fxprecision.apply(model) first")
    places = {place.owner: place for module, binding in bound for place in binding.places(module)}
    own = scope.Scope([p for p in places.values() if p.site.recipes], {}, Memory([], []))
    own.trains, outer = True, scope.current()
    scope.switch(outer, own)
    try:
        yield
    finally:
        scope.switch(own, outer)
