"""Under a rule for the body, verl's engines take log-probs as its rollout does."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fxprecision.aliases import Function
from fxprecision.engines.verl import hooks
from fxprecision.engines.verl.workers import Engine
from fxprecision.errors import warn
from fxprecision.kernels import whole_rows
from fxprecision.patching import replaced
from fxprecision.report.bound import bindings_in

RolloutConfig = Any
# An engine is not told of the rollout, but its worker builds that config before the first pass.
_rollout: dict[str, RolloutConfig] = {}


def note_rollout(validate: Function, config: RolloutConfig) -> None:
    validate(config)
    if config.name in ("vllm", "sglang"):
        _rollout["config"] = config


def outputs(prepare: Function, engine: Engine, *arguments: object, **named: object) -> object:
    if not any(binding.body for _, binding in bindings_in(engine.module)):
        return prepare(engine, *arguments, **named)
    sampled, banned, rollout = None, [], _rollout.get("config")
    if rollout is not None and rollout.name == "vllm":
        model = engine.model_config
        sampled, banned = len(model.tokenizer), hooks.find(*hooks.BANNED)(model.processor)
    if rollout is not None and (rollout.top_p != 1 or rollout.top_k > 0):
        warn(
            "the rollout draws from another distribution than the actor scores, so the importance "
            "ratio is not 1; set rollout.top_p=1 and rollout.top_k=-1"
        )
    ours = functools.partial(_log_probs, sampled, banned)
    with replaced(*hooks.owner_of(hooks.LOG_PROBS), ours):
        return prepare(engine, *arguments, **named)


def _log_probs(
    sampled: int | None, banned: list[int], logits: Tensor, labels: Tensor, **_: object
) -> Tensor:
    """From [tokens, vocabulary], a few tokens at a time.

    verl's vLLM draws only the first `sampled` ids, which the tokenizer has, and none that stands
    for an image. Its log-probs leave the others out. A prompt may hold one, which then counts.
    """
    barred = torch.zeros(logits.shape[1], dtype=torch.bool, device=logits.device)
    barred[logits.shape[1] if sampled is None else sampled :] = barred[banned] = True

    def of_some(rows: Tensor, own: Tensor) -> Tensor:
        rows = rows.masked_fill(barred.expand_as(rows).scatter(1, own, False), -torch.inf)
        return whole_rows.log_softmax(rows, torch.float32).gather(1, own)

    height = whole_rows.height_for(logits, logits.shape[1])
    pairs = zip(logits.split(height), labels[:, None].split(height), strict=True)
    return torch.cat([checkpoint(of_some, *pair, use_reentrant=False) for pair in pairs])[:, 0]
