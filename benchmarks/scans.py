"""The scan of a recurrent layer at real sizes, under `bitwise` and as transformers runs it.

The rival is the model's own function. On a GPU that is flash-linear-attention's or mamba_ssm's
kernel where those are installed, and otherwise it is torch code.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.body import Case
from benchmarks.contests import OURS, Contest
from benchmarks.runner import Target, gain_over
from fxprecision.binding import body_mode
from fxprecision.body import recurrent
from fxprecision.kernels.body.recurrence import Operands, Rule, rows_with_a_chunk

TORCH_CODE, KERNEL = "the model's torch code", "flash-linear-attention or mamba_ssm"
TARGETS = [
    Target(
        f"a recurrent layer's scan: within 1.3x of {rival}",
        lambda row, rival=rival: rival in row["rivals"],  # type: ignore[misc]
        lambda row, rival=rival: 1 / gain_over(rival)(row),  # type: ignore[misc]
        most=1.3,
    )
    for rival in (TORCH_CODE, KERNEL)
]


class Layer(NamedTuple):
    name: str
    groups: int
    heads: int
    depth: int
    width: int
    delta: bool
    decays: int = 1


LAYERS = (
    Layer("qwen3.5-35b", 16, 32, 128, 128, delta=True),
    Layer("nemotron-3-nano", 8, 64, 128, 64, delta=False),
)
_BUILT_TOO = (
    Layer("kda", 32, 32, 128, 128, delta=True, decays=128),
    Layer("mamba", 1, 8192, 16, 1, delta=False, decays=16),
    Layer("keys-of-96", 30, 30, 96, 192, delta=True),
)
Step = Callable[..., Tensor]


def _operands(layer: Layer, tokens: int, dtype: torch.dtype) -> Operands:
    """Shapes without storage, which is all that a build needs."""
    _, groups, heads, depth, width, delta, decays = layer
    narrow = functools.partial(torch.empty, 1, tokens, dtype=dtype, device="meta")
    wide = functools.partial(torch.empty, 1, dtype=torch.float32, device="meta")
    return Operands(
        narrow(groups, depth),
        narrow(groups, depth),
        narrow(heads, width),
        wide(tokens, heads, decays),
        wide(tokens, heads),
        wide(heads, rows_with_a_chunk(depth, width, delta), depth),
    )


def cases() -> Iterator[Case]:
    for layer in (*LAYERS, *_BUILT_TOO):
        for label, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
            for m in (1, 4096):
                operands = _operands(layer, m, dtype), None, Rule(layer.delta, layer.delta, dtype)
                yield Case(f"body/{layer.name}/scan/{label}/M={m}", "scan", operands)
        wide = _operands(layer, 4096, torch.float32)
        backward = wide, wide.v, wide.state[:, :, : layer.width], layer.delta
        yield Case(f"body/{layer.name}/scan-backward/fp32/M=4096", "scan_grad", backward)


def _delta_rule(file: ModuleType, layer: Layer, normal: Step) -> tuple[Step, list[Tensor]]:
    def step(cache: Any, *operands: Tensor) -> Tensor:
        state = None if cache is None else cache.get_recurrent_state(0)
        name = "torch_chunk" if state is None else "torch_recurrent"
        out, state = getattr(file, f"{name}_gated_delta_rule")(
            *operands[:3], g=operands[3], beta=operands[4], initial_state=state,
            output_final_state=cache is not None, use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        if cache is not None:
            cache.update_recurrent_state(state, 0)
        return out

    q, k = (normal(layer.groups, layer.depth) for _ in range(2))
    decay, beta = normal(layer.heads).float().abs() / -20, normal(layer.heads).sigmoid()
    return step, [q, k, normal(layer.heads, layer.width), decay, beta]


def _mamba2(file: ModuleType, layer: Layer, normal: Step) -> tuple[Step, list[Tensor]]:
    ones = torch.ones_like(normal(layer.heads)[0, 0])
    module = SimpleNamespace(
        layer_idx=0, num_heads=layer.heads, head_dim=layer.width, n_groups=layer.groups,
        ssm_state_size=layer.depth, intermediate_size=layer.heads * layer.width, chunk_size=128,
        time_step_limit=(0.0, torch.inf), A_log=-3 * ones, D=ones, dt_bias=0 * ones,
    )  # fmt: skip
    widths = (module.intermediate_size, *[layer.groups * layer.depth] * 2, layer.heads)
    return lambda cache, *x: file.mamba2_scan_forward(module, *x, cache), [*map(normal, widths)]


class _Cache:
    """What a scan uses of transformers' cache, whose methods differ among its releases."""

    state: Tensor | None = None

    def get_recurrent_state(self, *_: object, **__: object) -> Tensor | None:
        return self.state

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, layer: int) -> None:
        self.state = state if self.state is None else self.state.copy_(state)


def _runs(step: Step, operands: list[Tensor], work: str) -> Callable[[], object]:
    def training() -> object:
        with torch.enable_grad():
            out = step(None, *operands)
            return torch.autograd.grad(out, operands, out.detach())

    if work != "decoding":
        return training if work == "training" else functools.partial(step, None, *operands)
    step(cache := _Cache(), *operands)
    return functools.partial(step, cache, *operands)


def contests(layer: Layer, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    """For each count: a decode step of that many rows, or from 256 prefill and training."""
    model = "qwen3_5_moe" if layer.delta else "nemotron_h"
    recurrent.cover(path := f"transformers.models.{model}.modeling_{model}")
    file = importlib.import_module(path)
    if not layer.delta and not hasattr(file, "mamba2_scan_forward"):
        return  # an older transformers, whose Mamba-2 we do not stand in for
    installed = device == "cuda" and importlib.util.find_spec("fla" if layer.delta else "mamba_ssm")
    shown: Any = layer
    for count in tokens:
        lead = (count, 1) if count < 256 else (1, count)

        def normal(*shape: int, lead: tuple[int, int] = lead) -> Tensor:
            return torch.randn(*lead, *shape, device=device, dtype=torch.bfloat16)

        make = _delta_rule if layer.delta else _mamba2
        step, operands = make(file, layer, normal)
        operands = [x.requires_grad_(count >= 256) for x in operands]

        def ours(*arguments: object, step: Step = step) -> Tensor:
            return body_mode.under("auto", step, arguments, {})

        for work in ("decoding",) if count < 256 else ("prefill", "training"):
            forms = {OURS: ours, KERNEL if installed else TORCH_CODE: step}
            runs = {name: _runs(form, operands, work) for name, form in forms.items()}
            yield Contest(f"scan, {work}", shown, count, "bf16", runs, capturable=count < 256)
