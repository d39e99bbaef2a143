"""The log-probs of transformers' continuous batching, for a model with a rule for the body.

Its sampler takes `softmax(...).log()`, outside every `forward`, which rounds otherwise than a
trainer's `log_softmax`.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.aliases import Function
from fxprecision.kernels import whole_rows
from fxprecision.patching import patch, replaced
from fxprecision.policy.model import body_rules
from fxprecision.report.bound import policy_of

_RUNNERS = "transformers.generation.continuous_batching.model_runner"


def cover() -> None:
    """Other models keep transformers' own log-probs."""
    runner = getattr(sys.modules.get(_RUNNERS), "ModelRunner", None)
    if runner is not None and hasattr(runner, "_sample"):
        patch(runner, "_forward_process_and_sample", _step)


def _step(step: Function, runner: Any, model: nn.Module, *args: object, **kwargs: object) -> object:
    policy = policy_of(model) if runner.return_logprobs else None
    if policy is None or not body_rules(policy):
        return step(runner, model, *args, **kwargs)
    with replaced(runner, "_sample", functools.partial(_sample, runner)):
        return step(runner, model, *args, **kwargs)


def _sample(runner: Any, scores: Tensor, output_ids: Tensor) -> None:
    """`scores` is [1, rows, vocabulary]. `output_ids` gets tokens, and log-probs as bits."""
    type(runner)._sample(runner, scores, output_ids)
    tokens, rows = output_ids[0, : scores.shape[1], None].long(), scores.shape[1]
    chosen = whole_rows.log_softmax(scores[0], torch.float32).gather(1, tokens)[:, 0]
    output_ids[1, :rows].copy_(chosen.view(torch.int32))
