"""Binding the model of each of verl's FSDP engines: the actor's and the reference's."""

import functools
import logging
from typing import Any, cast

import torch.distributed as dist
from torch import nn

from fxprecision.aliases import Function
from fxprecision.binding import applying
from fxprecision.binding.plan import flash_attention
from fxprecision.binding.runtime import wrapper
from fxprecision.engines.model_setup import round_as_the_trainer
from fxprecision.engines.verl import hooks
from fxprecision.errors import PolicyError, warn
from fxprecision.ir import dtypes
from fxprecision.patching import wrapped
from fxprecision.policy.model import Policy, body_rules, resolve
from fxprecision.report.bound import bindings_in
from fxprecision.report.tables import Report

Engine = Any  # verl's `FSDPEngine`
_log = logging.getLogger("verl.fxprecision")


def new_engine(
    new: Function, model_type: str, backend: str, *rest: object, **named: object
) -> Engine:
    engine = new(model_type, backend, *rest, **named)
    if model_type == "language_model" and not isinstance(engine, hooks.find(*hooks.ENGINE)):
        warn(f"verl's {backend} engine is left as it is, so only the rollout has the policy")
    return engine


def shard(wrap: Function, engine: Engine, module: nn.Module) -> nn.Module:
    """Bind a language model as it goes to FSDP. A critic has no sampler to agree with."""
    if engine.model_config.model_type != "language_model":
        return wrap(engine, module)
    policy = resolve(None)
    _check(engine, policy)
    weights = {name for name, _ in module.named_parameters()}
    if engine.engine_config.strategy == "fsdp2":
        with wrapped(*hooks.owner_of(hooks.PRECISION), functools.partial(_precision, policy)):
            sharded = wrap(engine, module)
        report: Report | None = applying.apply(sharded, policy=policy).report
    else:  # the first FSDP takes the parameters away from their modules
        report = _bind_as_the_first_rank(module, policy)
        sharded = wrap(engine, module)
    for layer, binding in bindings_in(module) if engine._autocast_dtype in dtypes.HALVES else ():
        if binding.body is not None:  # FSDP runs it in 16 bits, whatever its master weights are
            binding.body.record.half = engine.device_mesh.device_type, engine._autocast_dtype
            if hasattr(layer, "cast_input_dtype_enabled"):  # peft would cast to the masters' dtype
                cast(Any, layer).cast_input_dtype_enabled = False
    if report is not None and engine.rank == 0:
        _log.warning("%s", report)
        if rounded := weights & {site.selection_bias or "" for site in report.sites}:
            warn(f"the selection bias {min(rounded)} is a parameter, so FSDP rounds it")
    return sharded


def _precision(policy: Policy, make: Function, **options: object) -> object:
    """FSDP2 would round each layer's inputs, such as OLMo's fp32 rotary angles. No sampler does."""
    return make(**options | ({"cast_forward_inputs": False} if body_rules(policy) else {}))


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


def _bind_as_the_first_rank(module: nn.Module, policy: Policy) -> Report | None:
    """Only that rank has weights yet, on its CPU. It sends the others its bindings."""
    report, found = None, list[Any]([None, None])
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
            round_as_the_trainer(module)  # this FSDP wants one dtype among a unit's parameters
            found[0] = {names[each]: own for each, own in bindings_in(module)}
            found[1] = {name: buffer.dtype for name, buffer in module.named_buffers()}
        except Exception as error:  # the others are waiting
            found[0] = error
    dist.broadcast_object_list(found)
    if not isinstance(bindings := found[0], dict):
        raise cast(Exception, bindings)
    if dist.get_rank():
        wrapper.replace([], [(module.get_submodule(name), own) for name, own in bindings.items()])
        for (
            name,
            buffer,
        ) in module.named_buffers():  # FSDP will send the restored values
            buffer.data = buffer.data.to(found[1][name])
    flash_attention.replace([], flash_attention.switches(module, policy))
    return report
