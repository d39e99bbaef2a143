"""`apply`, for a model or for a trainer."""

import sys
from collections.abc import Mapping
from typing import Any

from fxprecision.binding import handle
from fxprecision.binding.handle import Handle
from fxprecision.policy.model import PolicySource


def apply(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: "PolicySource | None" = None,
    convert_weights: bool = False,
) -> Handle:
    """Bind a policy to a model, so that it holds in eager code and under any compile backend.

    The model is run on the example inputs to find its sites. An earlier binding is replaced.
    `convert_weights` stores each weight in its rule's `weight_dtype`. On an error nothing changes.

    Given a transformers or TRL trainer, this binds all of its models.
    """
    trainers = sys.modules.get("transformers.trainer")
    if trainers is not None and isinstance(model, trainers.Trainer):
        from fxprecision.engines.trainers.binding import bind_trainer

        return bind_trainer(model, args, kwargs, policy, convert_weights)
    return handle.bind(model, args, kwargs, policy, convert_weights)
