"""What a router's rule means for the expert kernel that reads its logits."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision._torch import dispatcher
from fxprecision.aliases import Function, Layer
from fxprecision.engines.vllm import hooks
from fxprecision.errors import PolicyError
from fxprecision.ir import dtypes
from fxprecision.patching import patch
from fxprecision.policy.model import Policy
from fxprecision.semantics import contracts

_LOGITS = "router_logits"


def contracted_dtype(policy: Policy) -> tuple[torch.dtype, bool] | None:
    """Return the dtype that a contract wants of router logits, and whether they may be cast.

    vLLM calls its expert kernels inside one opaque op, and often not as torch ops at all. So of
    the contracts on ops, only one on that op's logits can be kept, and any other is refused.
    """
    contracts.by_op(policy)
    found = None
    for contract in (each for each in policy.contracts if not each.is_function):
        wanted = dict(contract.arguments)
        if dispatcher.op_arguments(contract.op) is None:
            reason = "no such op is registered in the worker"
        elif not contract.op.startswith("vllm::moe_forward"):
            reason = (
                "vLLM calls it out of the plugin's sight; state the dtypes in the router's rule"
            )
        elif wanted.keys() != {_LOGITS} or wanted[_LOGITS] not in dtypes.BY_NAME:
            reason = f"only a dtype for {_LOGITS!r} can be held there"
        else:
            stated = dtypes.BY_NAME[wanted[_LOGITS]], contract.on_mismatch == "cast"
            if found in (None, stated):
                found = stated
                continue
            reason = "another contract says otherwise of the same logits"
        raise PolicyError(f"{contract.where}: the contract on {contract.op} cannot hold: {reason}")
    return found


def follow_the_gates(
    dtype_of: Callable[[Layer], torch.dtype | None], say: Callable[[str], None]
) -> None:
    """Tell each MoE layer, while it picks its kernel, the dtype that its logits will have.

    A layer builds its gate just before its experts. The gate's own `out_dtype` decides nothing.
    """
    gate, config, experts = (hooks.find(*s) for s in (hooks.GATE, hooks.MOE_CONFIG, hooks.EXPERTS))
    last: list[torch.dtype | None] = []

    def note_gate(build: Function, self: Layer, *arguments: object, **named: object) -> None:
        build(self, *arguments, **named)
        last[:] = [dtype_of(self)]

    def set_dtype(finish: Function, self: Any) -> None:
        finish(self)
        if last and (dtype := last.pop()) not in (None, self.router_logits_dtype):
            self.stock_logits_dtype, self.router_logits_dtype = self.router_logits_dtype, dtype

    def warn_of_a_change(
        supports: Function, cls: type, moe_config: Any, *rest: object, **named: object
    ) -> object:
        verdict = supports(cls, moe_config, *rest, **named)
        if hasattr(moe_config, "stock_logits_dtype"):
            stock = copy.copy(moe_config)
            stock.router_logits_dtype = moe_config.stock_logits_dtype
            if supports(cls, stock, *rest, **named)[0] != verdict[0]:
                logits = f"{dtypes.name(moe_config.router_logits_dtype)} router logits"
                change = "now takes" if verdict[0] else "does not take"
                kernel = f"{cls.__name__} {change} {logits}"
                say(f"the policy changes which expert kernel runs: {kernel}")
        return verdict

    patch(gate, "__init__", note_gate)
    patch(config, "__post_init__", set_dtype)
    patch(experts, "is_supported_config", warn_of_a_change)
    experts.is_supported_config = staticmethod(experts.is_supported_config)


def selection_bias_of(runner: nn.Module) -> Tensor | None:
    holders = (getattr(runner, "router", None), *runner.modules())
    found = (getattr(holder, "e_score_correction_bias", None) for holder in holders)
    return next((bias for bias in found if isinstance(bias, torch.Tensor)), None)


def _kernels_of(runner: nn.Module) -> list[str]:
    methods = [getattr(module, "quant_method", None) for module in runner.modules()]
    return [getattr(getattr(each, "experts_cls", None), "__name__", "").lower() for each in methods]


def rounds_the_bias(runner: nn.Module) -> bool:
    """Whether the expert kernel rounds a selection bias to bf16, as TRT-LLM's MXINT4 one does."""
    return any("mxint4" in name for name in _kernels_of(runner))


def rounds_the_weights(runner: Layer) -> bool:
    """Whether the expert kernel routes too and gives bf16 top-k weights, as TRT-LLM's do."""
    return any("trtllm" in name for name in _kernels_of(runner)) and runner.is_monolithic
