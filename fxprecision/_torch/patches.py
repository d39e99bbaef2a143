"""Every patch of torch. docs/architecture.md says how long each lasts."""

import contextlib
import copy
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._ops import OpOverload
from torch.fx import GraphModule

from fxprecision._torch.dynamo_hints import constant, translator
from fxprecision.aliases import Args, Function, Kwargs


def show_hidden_calls(mode: type, wanted: Callable[[Function], bool]) -> None:
    """Have Dynamo hand the `wanted` functions to the function modes, while a `mode` is on.

    Eager code does that anyway. Dynamo goes by a list that lacks private ops such as
    `torch._grouped_mm`, most functions that work in place, and `F.sigmoid`.
    """
    listed = TorchInGraphFunctionVariable.torch_function_override_enabled

    def enabled(
        self: TorchInGraphFunctionVariable, tx: InstructionTranslator, args: Args, kwargs: Kwargs
    ) -> bool:
        if listed(self, tx, args, kwargs):
            return True
        state = tx.symbolic_torch_function_state
        on = any(each.python_type() is mode for each in state.mode_stack)
        on = on and state.torch_function_mode_enabled
        return on and any(v.is_tensor() for v in (*args, *kwargs.values())) and wanted(self.value)

    TorchInGraphFunctionVariable.torch_function_override_enabled = enabled  # type: ignore[method-assign, assignment]


def call_directly_from_inductor(op: OpOverload, function: Function) -> None:
    """Make Inductor's Python code call `function` in place of the overload `op`."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom

    def write(node: Any, write_line: Callable[[str], None]) -> None:
        arguments = ", ".join([*node.codegen_args(), *node.codegen_kwargs()])
        write_line(f"{node.get_name()} = torch.ops.{op}.direct({arguments})")

    op.direct = function
    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = custom.CustomCodegen(python=write)


def keep_chunked_losses_in_graphs(backend: str) -> None:
    """Under this backend, spare `F.linear_cross_entropy(options=)` its graph break.

    Compiled, it sets `allow_retain_graph` itself, but warns of that, and the rest runs eagerly.
    """
    options: Any = getattr(nn, "LinearCrossEntropyOptions", None)
    if (adjust := getattr(options, "_adjust", None)) is None:
        return

    @constant
    def is_ours() -> bool:
        return getattr(translator().output.compiler_fn, "__name__", None) == backend

    def adjusted(self: object, *args: object, **kwargs: object) -> Any:
        found = adjust(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and is_ours():
            return dataclasses.replace(found, allow_retain_graph=True)
        return found

    options._adjust = adjusted


def around_wrapped_methods(
    backend: Any, around: Callable[[nn.Module, Kwargs, MethodType], Function]
) -> None:
    """Let `around` replace each public method that a module compiled with `backend` hands on.

    It gets `torch.compile`'s wrapper, the `options`, and the bound method.
    """
    kind: Any = torch._dynamo.eval_frame.OptimizedModule
    plain = kind.__getattr__

    def get(wrapper: Any, name: str) -> Any:
        found = plain(wrapper, name)
        if torch.compiler.is_compiling() or name.startswith("_") or not inspect.ismethod(found):
            return found
        inner = vars(wrapper)["dynamo_ctx"].callback
        while hasattr(inner, "_torchdynamo_orig_backend"):
            inner = inner._torchdynamo_orig_backend
        if getattr(inner, "compiler_fn", inner) is backend and found.__self__ is wrapper._orig_mod:
            return around(wrapper, getattr(inner, "kwargs", {}).get("options") or {}, found)
        return found

    kind.__getattr__ = get


_stance_lock = threading.RLock()


@contextlib.contextmanager
def stance_of_this_thread(stance: str, backend: Function | None = None) -> Iterator[None]:
    """`torch.compiler.set_stance`, which leaves other threads as they were."""
    from torch._dynamo import eval_frame

    class ByThread:
        def __getattr__(self, name: str) -> Any:
            return getattr(own if threading.get_ident() == thread else others, name)

    own, thread = eval_frame.DynamoStance(stance, False, backend), threading.get_ident()  # type: ignore[arg-type]
    with _stance_lock:
        others = eval_frame._stance
        eval_frame._stance = ByThread()  # type: ignore[assignment]
        try:
            yield
        finally:
            eval_frame._stance = others


@contextlib.contextmanager
def borrowed_dynamo(backend: Function) -> Iterator[Callable[[Function], Function]]:
    """Yield a `torch.compile` that uses `backend` throughout and leaves no trace behind.

    Dynamo keeps compiled code on the code objects, where ours would use up the recompile limit,
    and remembers sizes, where ours would make the user's next compilation dynamic.
    """
    from torch._dynamo import convert_frame, eval_frame, pgo

    isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    known = {code() for code in convert_frame.input_codes.seen}
    kept = {code for code in known if code and eval_frame._debug_get_cache_entry_list(code)}
    sizes = copy.deepcopy(pgo._CODE_STATE)
    touched = set()

    def noting(graph: GraphModule, inputs: Sequence[object]) -> Function:
        touched.add(translator().f_code)
        return backend(graph, inputs)

    extra = {"isolate_recompiles": True} if isolate else {}
    try:
        with stance_of_this_thread("default", noting):
            yield lambda function: torch.compile(function, backend=noting, **extra)  # type: ignore
    finally:
        pgo._CODE_STATE = sizes
        seen = {code() for code in convert_frame.input_codes.seen} - {None}
        for code in (seen - kept) | (set() if isolate else touched):
            eval_frame.reset_code(code)  # type: ignore[arg-type]
