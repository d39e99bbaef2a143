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

    The model is run on the example inputs to find its routers and heads. An earlier binding is
    replaced. On an error nothing changes.

    Args:
        model: A `torch.nn.Module`, or a transformers or TRL trainer, all of whose models are bound.
        args: Positional example inputs, as a tuple. A Hugging Face text model needs none.
        kwargs: Keyword example inputs.
        policy: A preset's name, a YAML or JSON file, a dict or a `Policy`. The default is
            `$FXPRECISION_POLICY`, or else "accurate".
        convert_weights: Store each site's weight in its rule's `weight_dtype`.

    Returns:
        A handle with the `report` of sites. Its `remove()` takes the policy off.

    Raises:
        PolicyError: If the policy cannot be read, or cannot be honoured on this model.
        ValueError: If the model needs example inputs, and none are given.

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

        return bind_trainer(model, args, kwargs, policy, convert_weights)
    return handle.bind(model, args, kwargs, policy, convert_weights)
