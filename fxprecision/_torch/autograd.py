"""`torch.func`, and the checkpoints and functions that a backward pass comes back to."""

import functools
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TypeGuard

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import Tensor

from fxprecision._torch.dynamo_hints import constant, translator
from fxprecision.aliases import Args, Function

# What a backward pass comes back to: an `autograd.Function`'s node, or a checkpoint.
Block = torch.autograd.function.BackwardCFunction | torch.utils.checkpoint._CheckpointFrame


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


def outside_transforms(tensor: Tensor) -> Tensor:
    """Return the tensor that `torch.func.grad` has wrapped in this one, or else this one."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@constant
def in_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, which turns forward-mode off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_function_node(node: object) -> TypeGuard[torch.autograd.function.BackwardCFunction]:
    """Whether this is the `ctx`, and so the backward node, of an `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


@constant
def in_traced_function() -> bool:
    """Whether Dynamo is tracing the forward or backward of an `autograd.Function`.

    It does so as part of the caller or, from torch 2.16 on, as a frame after a graph break.
    """
    if (tracing := translator()) is None:
        return False
    tracer = tracing.output.current_tracer
    while tracer is not None and "autograd.Function" not in str(tracer.source_target):
        tracer = tracer.parent
    first = tracing.f_code.co_varnames[:1] if tracing.f_code.co_name == "forward" else ()
    return tracer is not None or any(is_function_node(tracing.f_locals.get(n)) for n in first)


def recomputers(stop: CodeType | None = None, passes: int = 1) -> Iterator[tuple[Block, Args]]:
    """Yield each running block that a backward pass will come back to, with its arguments.

    The search ends once it has passed `passes` frames of the code `stop`.
    """
    frame: FrameType | None = sys._getframe(1)
    in_a_function = in_function_forward()
    while frame is not None and passes:
        code = frame.f_code
        passes -= code is stop
        if code.co_filename == torch.utils.checkpoint.__file__ and "gen" in code.co_varnames:
            if (generator := frame.f_locals.get("gen")) is not None:
                held = generator.gi_frame.f_locals
                yield held["new_frame"], held["args"]
        elif in_a_function and code.co_name == "forward" and code.co_argcount:
            if is_function_node(first := frame.f_locals.get(code.co_varnames[0])):
                yield first, ()
        frame = frame.f_back


def hooked_recomputer() -> Block | None:
    """Return the innermost checkpoint's object with a `recompute_fn`, also if hooks opened it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    cells = getattr(hooks and hooks[0], "__closure__", None) or ()
    found = (cell.cell_contents for cell in cells)
    return next((f for f in found if isinstance(f, torch.utils.checkpoint._CheckpointFrame)), None)


def around_repeat(block: Block, wrap: Function) -> None:
    """Have `wrap(repeat, *arguments)` run the backward pass of one of `recomputers`' blocks.

    A node is held weakly, so that this makes no cycle of it.
    """
    if isinstance(block, torch.utils.checkpoint._CheckpointFrame):
        block.recompute_fn = functools.partial(wrap, block.recompute_fn)
        return
    reference = weakref.ref(block)
    for name in ("apply", "apply_boxed"):
        if method := getattr(type(block), name, None):
            repeat = vars(block).get(name, lambda *a, m=method: m(reference(), *a))
            setattr(block, name, functools.partial(wrap, repeat))
