"""Binding the model of each of verl's FSDP engines: the actor's and the reference's."""

import functools
import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fxprecision.aliases import Function
from fxprecision.binding import applying
from fxprecision.binding.plan import flash_attention
from fxprecision.binding.runtime import wrapper
from fxprecision.engines.verl import hooks
from fxprecision.errors import PolicyError, warn
from fxprecision.ir import dtypes
from fxprecision.kernels import whole_rows
from fxprecision.patching import replaced
from fxprecision.policy.model import Policy, body_rules, resolve
from fxprecision.report.bound import bindings_in

Engine = Any  # verl's `FSDPEngine`
_log = logging.getLogger("verl.fxprecision")


def new_engine(new: Function, model_type: str, backend: str, *rest: object, **named: object) -> Any:
    engine = new(model_type, backend, *rest, **named)
    if model_type == "language_model" and not isinstance(engine, hooks.find(*hooks.ENGINE)):
        warn(f"verl's {backend} engine is left as it is, so only the rollout has the policy")
    return engine


def shard(wrap: Function, engine: Engine, module: nn.Module) -> nn.Module:
    """Bind a language model as the engine hands it to FSDP. A critic has no sampler to agree with."""
    if engine.model_config.model_type != "language_model":
        return wrap(engine, module)
    policy = resolve(None)
    _check(engine, policy)
    if engine.engine_config.strategy == "fsdp2":
        wrapped = wrap(engine, module)
        report = applying.apply(wrapped, policy=policy).report
    else:  # the first FSDP takes the parameters away from their modules
        report = _bind_as_the_first_rank(module, policy)
        wrapped = wrap(engine, module)
    for _, binding in bindings_in(module) if engine._autocast_dtype in dtypes.HALVES else ():
        if binding.body is not None:  # FSDP runs it in 16 bits, whatever its master weights are
            binding.body.record.half = engine.device_mesh.device_type, engine._autocast_dtype
    if engine.rank == 0:
        _log.warning("%s", report)
    return wrapped


def _check(engine: Engine, policy: Policy) -> None:
    if not body_rules(policy):
        return
    in_use = {
        "ulysses_sequence_parallel_size=1": engine.use_ulysses_sp,  # it needs FlashAttention
        "use_fused_kernels=False": engine.model_config.use_fused_kernels,
        "use_liger=False": engine.model_config.use_liger,
    }
    if needs := [option for option, found in in_use.items() if found]:
        raise PolicyError(f"{policy!r} has a rule for the body; in verl set {', '.join(needs)}")


def _bind_as_the_first_rank(module: nn.Module, policy: Policy) -> object:
    """Only that rank has weights yet, on its CPU. It sends the others its bindings."""
    found: list[Any] = [None]
    if dist.get_rank() == 0:
        names = {each: name for name, each in module.named_modules()}
        try:
            # FlashAttention cannot make the example run on a CPU, under any policy.
            switches = flash_attention.switches(module, Policy.load("bitwise"))
            flash_attention.replace([], switches)
            try:
                report = applying.apply(module, policy=policy).report
            finally:
                flash_attention.replace(switches, [])
            found = [(str(report), [(names[each], own) for each, own in bindings_in(module)])]
        except Exception as error:  # the others are waiting
            found = [error]
    dist.broadcast_object_list(found)
    if isinstance(found[0], Exception):
        raise found[0]
    if dist.get_rank():
        wrapper.replace([], [(module.get_submodule(name), own) for name, own in found[0][1]])
    flash_attention.replace([], flash_attention.switches(module, policy))
    return found[0][0]


def outputs(prepare: Function, engine: Engine, *arguments: object, **named: object) -> Any:
    """Under a rule for the body, take log-probs as the rollout does."""
    if not any(binding.body for _, binding in bindings_in(engine.module)):
        return prepare(engine, *arguments, **named)
    config = engine.model_config
    sampled = None if config.tokenizer is None else len(config.tokenizer)
    barred = sampled, hooks.find(*hooks.BANNED)(config.processor)
    with replaced(*hooks.owner_of(hooks.LOG_PROBS), functools.partial(_log_probs, *barred)):
        return prepare(engine, *arguments, **named)


def _log_probs(
    sampled: int | None, banned: list[int], logits: Tensor, labels: Tensor, **_: object
) -> Tensor:
    """From [tokens, vocabulary], a few tokens at a time.

    verl's vLLM never draws an id that the tokenizer lacks, or one that stands for an image, and its
    log-probs leave those out. A prompt may hold one, which then keeps its place.
    """
    barred = torch.zeros(logits.shape[1], dtype=torch.bool, device=logits.device)
    barred[logits.shape[1] if sampled is None else sampled :] = barred[banned] = True

    def of_some(rows: Tensor, own: Tensor) -> Tensor:
        hidden = barred.expand_as(rows).scatter(1, own, False)
        return whole_rows.log_softmax(rows.masked_fill(hidden, -torch.inf), torch.float32).gather(
            1, own
        )

    height = whole_rows.height_for(logits, logits.shape[1])
    pairs = zip(logits.split(height), labels[:, None].split(height), strict=True)
    return torch.cat([checkpoint(of_some, *pair, use_reentrant=False) for pair in pairs])[:, 0]
