"""Every use of a private or unstable torch API. `tests/test_torch_private.py` tests each."""

import contextlib
import copy
import dataclasses
import dis
import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._prims_common import suggest_memory_format as memory_format_of
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "CustomGraphPass",
    "TorchDispatchMode",
    "memory_format_of",
    "statically_known_true",
    "tree_leaves",
    "tree_map",
]

F = TypeVar("F", bound=Callable[..., Any])

# Takes sizes, strides and a dtype, at a fifth of the cost of `torch.empty`.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# Whether autocast is on for any kind of device, without the cost of naming one.
any_autocast = torch._C._is_any_autocast_enabled


below_autograd = torch._C._AutoDispatchBelowAutograd


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


def outside_transforms(tensor: Tensor) -> Tensor:
    """Return the tensor that `torch.func.grad` has wrapped in this one, or else this one."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


_dispatch_modes, _function_modes = (
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
)
_is_tracing, _is_profiling = torch._C._is_tracing, torch._C._autograd._profiler_enabled


def is_intercepted(own_modes: int = 0) -> bool:
    """Whether a mode, a tracer or the profiler expects to see the ops that are called."""
    others = _function_modes() > own_modes
    return bool(others or _dispatch_modes() or _is_tracing() or _is_profiling())


def is_at_work() -> bool:
    """Whether autograd, a transform or anything that `is_intercepted` knows is on."""
    return torch.is_grad_enabled() or is_intercepted() or transforms_active()


class ThreadsOwnMode(TorchDispatchMode):
    """A dispatch mode that threads can enter at once. torch's own sets flags that they share."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def has_dispatch_mode() -> bool:
    return _dispatch_modes() > 0


def is_proxying() -> bool:
    """Whether `make_fx` is recording a graph, which may be trained later."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def constant(function: F) -> F:
    """Make Dynamo call `function` while tracing, and keep the result."""
    return torch.compiler.assume_constant_result(function)


def specialised(number: Any) -> Any:
    """Return the present value of a number that may be symbolic; a change then recompiles."""
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    traced = torch.compiler.is_dynamo_compiling() and isinstance(number, int | float)
    return guard_scalar(number) if symbolic or traced else number


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def size_hint(size: Any) -> Any:
    """Return a size's present value with no guard on it, or its formula if it has none."""
    if not isinstance(size, torch.SymInt):
        return size
    return size.node.hint if size.node.has_hint() else str(size)


def faking(tensors: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Return the mode in which calls on these fake tensors run."""
    shards = [local_shard(tensor) for tensor in tensors]
    return next(
        (t.fake_mode for t in shards if isinstance(t, FakeTensor)), contextlib.nullcontext()
    )


def op_name(target: Any) -> str | None:
    """Return `namespace::name` if `target` is a registered op."""
    if isinstance(target, torch._ops.OpOverload):
        return target.name().split(".")[0]
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name
    if isinstance(target, torch._library.custom_ops.CustomOpDef):
        return target._qualname
    return None


def op_arguments(name: str) -> list[str] | None:
    """Return the argument names of the op `namespace::name`, or None if there is no such op."""
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    if packet is None:
        return None
    return [argument.name for argument in getattr(packet, packet.overloads()[0])._schema.arguments]


def argument_types(overload: Any) -> list[str]:
    return [str(argument.type) for argument in overload._schema.arguments]


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """Return the kernel of an op that torch writes in terms of others, on every device.

    The op's own `has_kernel_for_dispatch_key` also counts kernels that only a tracer can call.
    """
    key, has = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C._dispatch_has_kernel
    whole = has(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if whole else None


def is_higher_order(target: Any) -> bool:
    """Whether `target` is an op that takes functions, as `flex_attention` and `cond` do."""
    return isinstance(target, torch._ops.HigherOrderOperator)


current_function_mode = torch.overrides._get_current_function_mode
function_modes = torch.overrides._get_current_function_mode_stack


@functools.cache
def show_hidden_calls(mode: type, wanted: Callable[[Any], bool]) -> None:
    """Have Dynamo hand the `wanted` functions to the function modes, while a `mode` is on.

    Eager code does that anyway. Dynamo goes by a list that lacks private ops such as
    `torch._grouped_mm`, most functions that work in place, and `F.sigmoid`.
    """
    listed = TorchInGraphFunctionVariable.torch_function_override_enabled

    def enabled(self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        if listed(self, tx, args, kwargs):
            return True
        state = tx.symbolic_torch_function_state
        on = any(each.python_type() is mode for each in state.mode_stack)
        on = on and state.torch_function_mode_enabled
        return on and any(v.is_tensor() for v in (*args, *kwargs.values())) and wanted(self.value)

    TorchInGraphFunctionVariable.torch_function_override_enabled = enabled  # type: ignore[method-assign]


def with_side_effects(change: Callable[..., Any], *arguments: Any) -> None:
    """Change Python state, which Dynamo otherwise refuses inside `checkpoint`.

    That is safe for a change that is undone before the checkpointed function returns, or that
    only the tracing itself reads.
    """
    _disable_side_effect_safety_checks_for_current_subtracer(change, *arguments)


def _set_strategy(functions: tuple[Callable[..., Any], ...], callees: str) -> None:
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    for function in functions:
        strategy = _FrameExecStrategy(_FrameAction.SKIP, getattr(_FrameAction, callees))
        set_code_exec_strategy(function.__code__, strategy)


def inline_only(*functions: Callable[..., Any]) -> None:
    """Let Dynamo trace these as part of a caller, but never compile one as a frame of its own."""
    _set_strategy(functions, "SKIP")


def pass_through(*functions: Callable[..., Any]) -> None:
    """As `inline_only`, but the frames that they call are still compiled."""
    _set_strategy(functions, "DEFAULT")


def is_checkpoint(function: Any) -> bool:
    """Whether this is what Dynamo makes of `torch.utils.checkpoint.checkpoint`."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


@constant
def in_nested_graph() -> bool:
    """Whether Dynamo is tracing a checkpointed function, an `autograd.Function` or the like."""
    return _translator() is not None and _translator().output.current_tracer.parent is not None


@constant
def in_traced_function() -> bool:
    """Whether Dynamo is tracing the forward or backward of an `autograd.Function`.

    It does so as part of the caller or, from torch 2.16 on, as a frame after a graph break.
    """
    if (translator := _translator()) is None:
        return False
    tracer = translator.output.current_tracer
    while tracer is not None and "autograd.Function" not in str(tracer.source_target):
        tracer = tracer.parent
    first = translator.f_code.co_varnames[:1] if translator.f_code.co_name == "forward" else ()
    return tracer is not None or any(is_function_node(translator.f_locals.get(n)) for n in first)


graph_break = torch._dynamo.graph_break

_NOT_THE_USERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


def is_users(code: Any) -> bool:
    return not code.co_filename.startswith(_NOT_THE_USERS)


def runs_a_graph(code: Any) -> bool:
    """Whether this code runs what AOTAutograd has compiled. Torch 2.11 leaves modes on for it."""
    return code.co_filename.endswith(os.path.join("_aot_autograd", "runtime_wrappers.py"))


def user_line() -> tuple[str, int]:
    """Return the file and line of the innermost running code outside torch and this package."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame.f_code):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@constant
def in_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, which turns forward-mode off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_function_node(node: Any) -> bool:
    """Whether this is the `ctx`, and so the backward node, of an `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def recomputers(stop: Any = None, passes: int = 1) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield each running block that a backward pass will come back to, with its arguments.

    That is an `autograd.Function`'s node, or an object whose `recompute_fn` runs a checkpointed
    function again. The search ends once it has passed `passes` frames of the code `stop`.
    """
    frame: Any = sys._getframe(1)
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


def hooked_recomputer() -> Any:
    """Return the innermost checkpoint's object with a `recompute_fn`, also if hooks opened it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    cells = getattr(hooks and hooks[0], "__closure__", None) or ()
    found = (cell.cell_contents for cell in cells)
    return next((f for f in found if isinstance(f, torch.utils.checkpoint._CheckpointFrame)), None)


def around_repeat(block: Any, wrap: Callable[..., Any]) -> None:
    """Have `wrap(repeat, *arguments)` run the backward pass of one of `recomputers`' blocks.

    A node is held weakly, so that this makes no cycle of it.
    """
    if not is_function_node(block):
        block.recompute_fn = functools.partial(wrap, block.recompute_fn)
        return
    reference = weakref.ref(block)
    for name in ("apply", "apply_boxed"):
        if method := getattr(type(block), name, None):
            repeat = vars(block).get(name, lambda *a, m=method: m(reference(), *a))
            setattr(block, name, functools.partial(wrap, repeat))


def wrapper_subclass(cls: type, like: Tensor, dtype: torch.dtype) -> Any:
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)  # type: ignore[arg-type]


no_function_modes = torch._C.DisableTorchFunction
no_torch_function = torch._C._disabled_torch_function_impl


def local_shard(tensor: Tensor) -> Tensor:
    """Return a DTensor's own shard, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def own_tensor(module: nn.Module, name: str) -> Any:
    """`getattr`, at a fraction of its cost for a parameter; None if there is no such thing."""
    found = module._parameters.get(name)
    return getattr(module, name, None) if found is None else found


def child_of(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules.get(name)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass stands between this tensor and its values, as a quantised one does."""
    own = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return own and not is_fake(tensor)


def has_own_functions(value: object) -> bool:
    """Whether a tensor's subclass is yet to have its say in the torch call that it is given to."""
    own = getattr(type(value), "__torch_function__", no_torch_function)
    plain = type(value) is Tensor or own is no_torch_function
    return not plain and torch._C._is_torch_function_enabled()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


TRACED_TENSORS = (FakeTensor, FunctionalTensor)  # what a compiler runs a model on


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute on real tensors in the middle of a compilation."""
    with unset_fake_temporarily(), _disable_current_modes(), torch.no_grad():
        yield


def compile_with_inductor(graph: GraphModule, inputs: Any, patches: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches=patches)


def call_directly_from_inductor(op: Any, function: Callable[..., Any]) -> None:
    """Make Inductor's Python code call `function` in place of the overload `op`."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom

    def write(node: Any, write_line: Callable[[str], None]) -> None:
        arguments = ", ".join([*node.codegen_args(), *node.codegen_kwargs()])
        write_line(f"{node.get_name()} = torch.ops.{op}.direct({arguments})")

    op.direct = function
    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = custom.CustomCodegen(python=write)


def inductor_options() -> dict[str, Any]:
    """Return every Inductor option with its present value."""
    import torch._inductor.config as config

    return config.get_config_copy()  # type: ignore[attr-defined]


def inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Check `mode` and `options` as the stock backend does, and return them as one dict."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def reset_cuda_graphs() -> None:
    if module := sys.modules.get("torch._inductor.cudagraph_trees"):
        module.reset_cudagraph_trees()


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`'s wrapper, DDP's and DeepSpeed's."""
    while True:
        if isinstance(model, torch._dynamo.eval_frame.OptimizedModule):
            model = model._orig_mod
        elif isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__):
            model = model.module  # type: ignore[assignment]
        else:
            return model


def _translator() -> Any:
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:
        return None


def graph_being_compiled() -> Graph | None:
    translator = _translator()
    return translator and translator.output.graph


def ends_in_graph_break() -> bool:
    """Whether the frame being compiled goes on after its graph."""
    translator = _translator()
    reason = getattr(translator and translator.output, "compile_subgraph_reason", None)
    return bool(reason and reason.graph_break)


def words_after_break() -> set[str]:
    """Return the names that the frame's code uses from its graph break on, and `@` for that."""
    translator = _translator()
    line, words = 0, set()
    for instruction in dis.get_instructions(translator.f_code):
        starts = instruction.starts_line and getattr(
            instruction, "line_number", instruction.starts_line
        )
        line = starts or line
        if line >= translator.lineno:
            matmul = "MATRIX" in instruction.opname or instruction.argrepr in ("@", "@=")
            named = instruction.opcode in dis.hasname
            words |= {"@"} if matmul else {instruction.argval} if named else set()
    return words


def is_last_compilation() -> bool:
    """Whether one more kind of input would take this frame past the recompile limit."""
    found = torch._guards.CompileContext.current_compile_id()
    return bool(found) and found.frame_compile_id + 1 == torch._dynamo.config.recompile_limit  # type: ignore[union-attr, operator]


def outermost_compiled_call() -> tuple[Any, list[Callable[[], None]]] | None:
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


def keep_chunked_losses_in_graphs(backend: str) -> None:
    """Under this backend, spare `F.linear_cross_entropy(options=)` its graph break.

    Compiled, it sets `allow_retain_graph` itself, but warns of that, and the rest runs eagerly.
    """
    options: Any = getattr(nn, "LinearCrossEntropyOptions", None)
    if (adjust := getattr(options, "_adjust", None)) is None:
        return

    @constant
    def is_ours() -> bool:
        return getattr(_translator().output.compiler_fn, "__name__", None) == backend

    def adjusted(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = adjust(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and is_ours():
            return dataclasses.replace(found, allow_retain_graph=True)
        return found

    options._adjust = adjusted


def around_wrapped_methods(backend: object, around: Callable[[Any, Any, Any], Any]) -> None:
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


@contextlib.contextmanager
def before_next_call(model: Any, prepare: Callable[[Any, Any], None]) -> Iterator[None]:
    """Give `prepare` the next call's arguments. Unlike a hook, it may swap `forward`."""
    own, lock, preparing = model._compiled_call_impl, threading.RLock(), list[bool]()

    def first(*args: Any, **kwargs: Any) -> Any:
        with lock:  # other threads wait, and `prepare` may itself call the model
            if not preparing:
                preparing.append(True)
                prepare(args, kwargs)
                model._compiled_call_impl = own
        return (own or model._call_impl)(*args, **kwargs)

    model._compiled_call_impl = first
    try:
        yield
    finally:
        if model._compiled_call_impl is first:
            model._compiled_call_impl = own


def runs_eager_code() -> bool:
    """Whether Dynamo has left some caller of the frame being compiled to run as it is."""
    found, frame = False, inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        compiling = frame.f_code.co_filename == torch._dynamo.convert_frame.__file__
        found, frame = not compiling and (found or is_users(frame.f_code)), frame.f_back
    return found and frame is not None


def compiles_only_decoding(model: nn.Module) -> bool:
    """Whether transformers' `generate` has compiled this model for itself."""
    return "_compiled_call" in vars(model) and model._compiled_call_impl is None


_stance_lock = threading.RLock()


@contextlib.contextmanager
def stance_of_this_thread(stance: str, backend: Any = None) -> Iterator[None]:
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
    found: list[Any] = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            found.insert(0, frame.f_locals.get("self"))
        frame = frame.f_back
    if translator := _translator():
        scope = {"L": translator.f_locals, "G": translator.f_globals}
        values: dict[str, Any] = {}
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
    own = _translator().f_code.co_varnames[:1]
    return id(_translator().f_locals.get(own[0]) if own else None)


@contextlib.contextmanager
def borrowed_dynamo(backend: Callable[..., Any]) -> Iterator[Callable[[Any], Any]]:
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

    def noting(graph: GraphModule, inputs: Any) -> Any:
        touched.add(_translator().f_code)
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


def is_restart(error: Exception) -> bool:
    """Whether `error` is Dynamo's way of starting a frame again, and no failure."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)
