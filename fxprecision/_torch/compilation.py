"""What a backend can learn of the frame that it compiles, and the way into Inductor."""

import contextlib
import dis
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule, Node

from fxprecision._torch.dynamo_hints import is_users, translator
from fxprecision._torch.nn_modules import uncompiled
from fxprecision.aliases import Function, Kwargs

__all__ = ["CustomGraphPass"]


def graph_being_compiled() -> Graph | None:
    tracing = translator()
    return tracing and tracing.output.graph


def ends_in_graph_break() -> bool:
    """Whether the frame being compiled goes on after its graph."""
    tracing = translator()
    reason = getattr(tracing and tracing.output, "compile_subgraph_reason", None)
    return bool(reason and reason.graph_break)


def words_after_break() -> set[str]:
    """Return the names that the frame's code uses from its graph break on, and `@` for that."""
    tracing = translator()
    line, words = 0, set()
    for instruction in dis.get_instructions(tracing.f_code):
        starts = instruction.starts_line  # a flag from Python 3.13 on, and else the line
        starts = starts and getattr(instruction, "line_number", starts)
        line = starts or line
        if line >= tracing.lineno:
            matmul = "MATRIX" in instruction.opname or instruction.argrepr in ("@", "@=")
            named = instruction.opcode in dis.hasname
            words |= {"@"} if matmul else {instruction.argval} if named else set()
    return words


def is_last_compilation() -> bool:
    """Whether one more kind of input would take this frame past the recompile limit."""
    found = torch._guards.CompileContext.current_compile_id()
    return bool(found) and found.frame_compile_id + 1 == torch._dynamo.config.recompile_limit  # type: ignore[union-attr, operator]


def outermost_compiled_call() -> tuple[object, list[Callable[[], None]]] | None:
    """Return what the running `torch.compile` wraps, and the list of what it calls as it ends."""
    found, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and "cleanups" in frame.f_locals:
            found = frame.f_locals["fn"], frame.f_locals["cleanups"]
        frame = frame.f_back
    if found is None:
        return None
    target = inspect.unwrap(found[0], stop=lambda each: isinstance(each, nn.Module))
    return getattr(target, "__self__", target), found[1]


def runs_eager_code() -> bool:
    """Whether Dynamo has left some caller of the frame being compiled to run as it is."""
    found, frame = False, inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        compiling = frame.f_code.co_filename == torch._dynamo.convert_frame.__file__
        found, frame = not compiling and (found or is_users(frame.f_code)), frame.f_back
    return found and frame is not None


def compile_id() -> str:
    """Dynamo's name for this compilation, as in its logs: frame and attempt."""
    found = torch._guards.CompileContext.current_compile_id()
    return f"{found.frame_id}_{found.frame_compile_id}" if found else "0_0"


def real_input(placeholder: Node) -> Any:
    """Return the value that Dynamo saw for one of its graph's inputs."""
    argument = placeholder.meta.get("grapharg")
    return None if argument is None else argument.example


def modules_around(placeholders: list[Node]) -> list[nn.Module]:
    """Return the modules that the frame being compiled runs in or reads, outermost first."""
    found: list[object] = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            found.insert(0, frame.f_locals.get("self"))
        frame = frame.f_back
    if tracing := translator():
        scope = {"L": tracing.f_locals, "G": tracing.f_globals}
        values: dict[str, object] = {}
        for node in placeholders:
            chain: list[str] = []
            source = getattr(node.meta.get("grapharg"), "source", None)
            while source is not None:
                chain.insert(0, source.name)
                source = getattr(source, "base", None)
            for name in chain:
                if name not in values:
                    values[name] = None
                    with contextlib.suppress(Exception):  # some sources name Dynamo's own helpers
                        values[name] = eval(name, scope)
                if isinstance(values[name], nn.Module):
                    break
        found += values.values()
    modules = [uncompiled(m) for m in found if isinstance(m, nn.Module)]
    return list({id(m): m for m in modules if not isinstance(m, GraphModule)}.values())


def module_id_of(node: Node) -> int:
    """Return the `id` of the innermost module that a node of the graph being compiled runs in."""
    if stack := node.meta.get("nn_module_stack"):
        return int(next(reversed(stack)).partition("@")[0])
    own = translator().f_code.co_varnames[:1]
    return id(translator().f_locals.get(own[0]) if own else None)


Untraceable = torch._dynamo.exc.Unsupported


@contextlib.contextmanager
def in_whole_graphs() -> Iterator[None]:
    """Have a graph break raise `Untraceable`, and let one class of layer have many graphs.

    `fullgraph` would not do, since with it Dynamo also traces sizes that follow from values.
    """
    # Given a symbolic float, Dynamo would trace everything twice, which fails on a device mesh.
    settings = torch._dynamo.config.patch(recompile_limit=64, specialize_float=True)
    with torch._dynamo.error_on_graph_break(True), settings:
        yield


def is_restart(error: Exception) -> bool:
    """Whether `error` is Dynamo's way of starting a frame again, and no failure."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def compile_with_inductor(graph: GraphModule, inputs: Sequence[Any], patches: Kwargs) -> Function:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches=patches)  # type: ignore[return-value]


def compile_aside(function: Function, inputs: Sequence[torch.Tensor], patches: Kwargs) -> Function:
    """Compile a function of real tensors with Inductor, in the middle of another compilation."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch._guards.tracing(None), torch.fx.traceback.preserve_node_meta(False):
        graph = make_fx(lambda *own: function(*own), tracing_mode="fake")(*inputs)
        return compile_with_inductor(graph, inputs, patches)


def look_up(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Trace `table[index]` with no check of bounds. The table is real, and becomes a constant."""
    return torch.ops.aten._unsafe_index(torch.ops.aten.lift_fresh(table), [index])


def inductor_options() -> Kwargs:
    """Return every Inductor option with its present value."""
    import torch._inductor.config as config

    return config.get_config_copy()  # type: ignore[attr-defined]


def inductor_patches(mode: str | None, options: Kwargs) -> Kwargs:
    """Check `mode` and `options` as the stock backend does, and return them as one dict."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def reset_cuda_graphs() -> None:
    if module := sys.modules.get("torch._inductor.cudagraph_trees"):
        module.reset_cudagraph_trees()
