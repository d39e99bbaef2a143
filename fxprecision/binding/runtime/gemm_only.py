"""The fast path for a router whose own code already does what the rule would, after its GEMM.

In the cold caches of a decode step the scope costs several times the router itself. So where the
example run showed that only the GEMM needs replacing, and `forward` is the same code without a
branch, this much smaller mode takes its place. `benchmarks.real_model overhead` measures it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxprecision import events
from fxprecision._torch import autograd, dispatcher, dynamo_hints, nn_modules
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.binding.runtime import bytecode_analysis, topk_replay
from fxprecision.binding.runtime.sites import BoundSite, recipe_key
from fxprecision.kernels import dispatch
from fxprecision.ops import sharded


class GemmOnly(TorchFunctionMode):
    def __init__(self, weight: Tensor, spec: str, in_body: bool) -> None:
        self.weight, self.spec, self.in_body = weight, spec, in_body

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is not F.linear or len(args) < 2 or args[1] is not self.weight:
            return func(*args, **kwargs) if kwargs else func(*args)
        x = args[0]
        seen = torch.is_grad_enabled() or torch.compiler.is_compiling()
        seen = seen or dispatcher.is_intercepted(self.in_body) or autograd.transforms_active()
        seen = seen or bool(events.op_calls)
        if seen or type(x) is not Tensor or x.dim() != 2 or x.is_meta or x.is_neg():
            return sharded.linear(x, self.weight, None, self.spec)
        with dispatcher.no_function_modes():
            return dispatch.run("store", self.spec, x, self.weight)


def mode_for(
    site: BoundSite, module: nn.Module, forward: Function, in_body: bool
) -> GemmOnly | None:
    """Return the mode for one eager call of a router's own module, if all is as it was recorded."""
    name, dtype, digest = site.facts.gemm_only  # type: ignore[misc]
    weight = nn_modules.own_tensor(module, name)
    if type(weight) is not nn.Parameter or weight.dtype is not dtype:
        return None
    if (site.key is not None and topk_replay.key_of(site) is not None) or dispatcher.any_autocast():
        return None
    code, (checked, spec) = getattr(getattr(forward, "func", None), "__code__", None), site.checked
    if code is not checked:
        same = bytecode_analysis.digest(code) == digest
        spec = site.recipes[recipe_key(dtype, dtype)].spec if same else None
        site.checked = code, spec
    return None if spec is None else GemmOnly(weight, spec, in_body)


dynamo_hints.inline_only(GemmOnly.__torch_function__, mode_for)
