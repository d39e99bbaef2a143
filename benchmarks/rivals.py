"""The strongest rivals on a GPU. Those of other projects run where they are installed."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.shapes import Router
from fxprecision.ir.spec import Spec
from fxprecision.kernels.gpu import cublas, hardware
from fxprecision.kernels.problem import Problem

FUSED_TOP_K = "cuBLAS and one top-k kernel"


def cublas_then_top_k(router: Router, x: Tensor) -> Callable[[], Any]:
    """What an engine does: `mm(out_dtype=)`, then all of the routing in one launch."""
    model, named = router.model, {}
    if router.bias is not None:
        named["bias"] = router.bias.detach()
    if model.selection_bias:
        named["selection_bias"] = router.selection_bias
    problem = Problem.of("route", Spec(routing=model.routing()), x, router.weight, named)
    kernel = cublas.CublasKernel(problem, hardware.gpu_of(x.device))
    return lambda: kernel(x, router.weight, named)[:2]


def vllms_gate(weight: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    """vLLM's router GEMM, which picks among its own kernels, for a weight [experts, hidden]."""
    try:
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.distributed import parallel_state
        from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    except ImportError:
        return {}
    alone = mock.Mock(rank_in_group=0, world_size=1)  # all that a gate asks of its process group
    with set_current_vllm_config(VllmConfig()), mock.patch.object(parallel_state, "_TP", alone):
        sizes, dtypes = (
            weight.shape[::-1],
            {"out_dtype": torch.float32, "params_dtype": weight.dtype},
        )
        gate = GateLinear(*sizes, **dtypes, return_bias=False)
        gate.weight.data = weight.detach().clone()
        gate.quant_method.process_weights_after_loading(gate)
    return {"vLLM's gate": gate}


def fused_losses() -> dict[str, Callable[..., Tensor]]:
    """Summed cross-entropy from x [tokens, hidden], weight [vocabulary, hidden] and labels."""
    losses: dict[str, Callable[..., Tensor]] = {}
    with contextlib.suppress(ImportError):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(reduction="sum")
        losses["Liger"] = lambda x, weight, labels: liger(weight, x, labels)
    with contextlib.suppress(ImportError):
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        losses["quack"] = functools.partial(chunked_linear_cross_entropy, reduction="sum")
    return losses
