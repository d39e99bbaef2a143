"""Telling Dynamo how to trace our own code, and asking it where that tracing stands."""

import os
import sys
from types import CodeType
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fxprecision.aliases import Function

F = TypeVar("F", bound=Function)

graph_break = torch._dynamo.graph_break

_NOT_THE_USERS = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def constant(function: F) -> F:
    """Make Dynamo call `function` while tracing, and keep the result."""
    return torch.compiler.assume_constant_result(function)


def specialised(number: Any) -> Any:
    """Return the present value of a number that may be symbolic; a change then recompiles."""
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    traced = torch.compiler.is_dynamo_compiling() and isinstance(number, int | float)
    return guard_scalar(number) if symbolic or traced else number


def with_side_effects(change: Function, *arguments: object) -> None:
    """Change Python state, which Dynamo otherwise refuses inside `checkpoint`.

    That is safe for a change that is undone before the checkpointed function returns, or that
    only the tracing itself reads.
    """
    _disable_side_effect_safety_checks_for_current_subtracer(change, *arguments)


def _set_strategy(functions: tuple[Function, ...], callees: str) -> None:
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    for function in functions:
        strategy = _FrameExecStrategy(_FrameAction.SKIP, getattr(_FrameAction, callees))
        set_code_exec_strategy(function.__code__, strategy)


def inline_only(*functions: Function) -> None:
    """Let Dynamo trace these as part of a caller, but never compile one as a frame of its own."""
    _set_strategy(functions, "SKIP")


def pass_through(*functions: Function) -> None:
    """As `inline_only`, but the frames that they call are still compiled."""
    _set_strategy(functions, "DEFAULT")


def is_checkpoint(function: Function) -> bool:
    """Whether this is what Dynamo makes of `torch.utils.checkpoint.checkpoint`."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


def translator() -> Any:
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:
        return None


@constant
def in_nested_graph() -> bool:
    """Whether Dynamo is tracing a checkpointed function, an `autograd.Function` or the like."""
    return translator() is not None and translator().output.current_tracer.parent is not None


def is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_NOT_THE_USERS)


def runs_a_graph(code: CodeType) -> bool:
    """Whether this code runs what AOTAutograd has compiled. Torch 2.11 leaves modes on for it."""
    return code.co_filename.endswith(os.path.join("_aot_autograd", "runtime_wrappers.py"))


def user_line() -> tuple[str, int]:
    """Return the file and line of the innermost running code outside torch and this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame.f_code):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def mark_static(tensor: torch.Tensor) -> None:
    """Have compiled code take this tensor's sizes as constants, as it does a parameter's."""
    torch._dynamo.mark_static(tensor)
