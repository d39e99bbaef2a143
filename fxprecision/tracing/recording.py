"""Recording one eager run of a model as a single FX graph.

Dynamo sees a model in pieces, or not at all. This sees all of it, in the same vocabulary, whatever
its control flow, and leaves Dynamo's caches alone.
"""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxprecision._torch import dispatcher, dynamo_hints, nn_modules, patches
from fxprecision.aliases import Args, Function, Kwargs, PreTrainedModel
from fxprecision.body import parallel_styles, recurrent, sharding
from fxprecision.body.token_marks import Marked
from fxprecision.ir import dtypes
from fxprecision.kernels import dispatch
from fxprecision.ops import sharded
from fxprecision.passes import runner
from fxprecision.passes.context import Context
from fxprecision.passes.graph.view import GraphView, Owners, owners_in
from fxprecision.patching import around_each_forward, modes_restored
from fxprecision.policy.model import Policy, body_rules, kernel_at
from fxprecision.report.bound import unbound
from fxprecision.semantics import calls, contracts, matmuls, orders
from fxprecision.semantics.calls import Call
from fxprecision.semantics.names import plain_path
from fxprecision.tracing.rehearsal import Inputs, rehearsal


def example_inputs(model: nn.Module, args: object, kwargs: Mapping[str, object] | None) -> Inputs:
    """Return the caller's inputs or, for a Hugging Face model given none, a few tokens."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(args, Mapping):
        raise TypeError("args must be a tuple; pass a dict of inputs as kwargs")
    args = tuple(args) if isinstance(args, Sequence) else (args,)
    inner = nn_modules.uncompiled(model)
    if args or kwargs:
        return args, dict(kwargs or {})
    if getattr(inner, "main_input_name", None) != "input_ids":
        try:
            inspect.signature(inner.forward).bind()
        except TypeError:
            name = type(inner).__name__
            raise ValueError(f"{name} needs example inputs: pass args or kwargs") from None
        return (), {}
    # A wrapper, such as an engine or peft's, passes attributes on but may have a config of its own.
    owners = (m for m in inner.modules() if "main_input_name" in (*dir(type(m)), *vars(m)))
    hugging_face: PreTrainedModel = next(owners, inner)
    config = hugging_face.config
    table = hugging_face.get_input_embeddings()
    device = getattr(getattr(table, "_hf_hook", None), "execution_device", None)  # if offloaded
    device = next(table.parameters()).device if device is None else device
    ids = torch.arange(3, 11, device=device)[None] % config.get_text_config().vocab_size
    inputs = {"input_ids": ids, "use_cache": False}
    if "return_dict" in inspect.signature(hugging_face.forward).parameters:
        inputs["return_dict"] = True  # verl's fused head insists
    return (), {**inputs, "decoder_input_ids": ids} if config.is_encoder_decoder else inputs


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off gradients and each module's `training`, for the length of a block."""
    with modes_restored(model), torch.no_grad():
        for module in model.modules():
            module.training = False
        yield


class Recorder(TorchFunctionMode):
    """Builds the graph. A node's `modules` are the paths of the forwards that it ran in."""

    def __init__(
        self, model: nn.Module, policy: Policy, keep: Callable[[str], bool] | None
    ) -> None:
        super().__init__()
        self.graph, self.model = Graph(), model
        self.owners = owners_in(model)
        self._held = [*model.parameters(), *model.buffers()]  # so that no id in `owners` is reused
        self.inputs: dict[Node, Tensor] = {}
        self.values: dict[Node, Tensor] = {}  # what the calls in `keep`'s modules read
        self.dtype_reads: list[tuple[Node, Node]] = []  # each value, and the last call before that
        self.stack: tuple[str, ...] = ()
        self.returned: dict[str, list[Node | None]] = {}  # by each forward; None for what is opaque
        self.received: dict[str, Node | None] = {}  # the tokens of each forward's first call
        self.given: Inputs = ((), {})
        self.tokens: list[Node] = []  # the model's inputs that have a value for each token
        self.kept: set[Node] = set()  # the nodes whose tensors the model has kept
        self._keep, self.op_contracts = keep, contracts.by_op(policy)
        self._nodes = WeakIdKeyDictionary()
        self._last_input = self.graph.placeholder("start")
        # The body's ops are judged from the record, so it holds our forms of layers.
        self._policy, self.body = policy, Marked(None)
        self._has_body = keep is None and bool(body_rules(policy))
        for file in recurrent.files_of(model) if self._has_body else ():
            recurrent.cover(file)
        if self._has_body and any(map(sharded.is_sharded, self._held)):
            parallel_styles.cover()

    def _run_in(self, stack: tuple[str, ...]) -> None:
        self.stack = stack
        if self._has_body and stack:
            self.body.kernel = kernel_at(self._policy, plain_path(stack[-1]))

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        call = calls.parse(func, args, kwargs or {})
        if call.name == "dtype" and (read := self._nodes.get(args[0])) is not None:
            self.dtype_reads.append((read, next(iter(reversed(self.graph.nodes)))))
        if call.name in calls.QUERIES:
            return func(*args, **call.kwargs)
        given = self.nodes_for((args, call.kwargs))
        result = self._run(func, call)
        if not any(isinstance(v, Tensor) for v in (*calls.operands(call), *_items(result))):
            return result
        if getattr(func, "__name__", "") == "__get__":
            func, given = getattr, ((*given[0], func.__self__.__name__), {})  # type: ignore[attr-defined]
        name = call.name or "call"
        node = self.graph.create_node("call_function", func, given[0], given[1], name)
        node.meta["modules"], node.meta["line"] = self.stack, dynamo_hints.user_line()
        node.meta["custom"] = dict(torch.fx.traceback.get_current_meta().get("custom", {}))
        self._register(node, result)
        return result

    def call_function(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Take a call of a function that a contract names, as if it were a torch op."""
        self.__exit__(None, None, None)
        try:
            return self.__torch_function__(function, (), args, kwargs)
        finally:
            self.__enter__()

    def _run(self, func: Function, call: Call) -> Any:
        """Run a call, also one that works only once the policy has mended its dtypes."""
        if self.body.kernel is not None:
            if (result := sharding.run(call.name, func, call.args, call.kwargs)) is not None:
                return result
        if call.name in self.op_contracts:
            op = self.op_contracts[call.name]
            lenient = op._replace(contract=dataclasses.replace(op.contract, on_mismatch="cast"))
            for wrong in contracts.mismatches(lenient, call, calls.tensor_of):
                call = contracts.replaced(op, call, wrong.argument, wrong.value.to(wrong.wanted))
        elif (gemm := matmuls.gemm(call, calls.tensor_of)) is not None:
            held = {t.dtype for t in gemm[:3] if t is not None}
            if len(held) > 1 and held <= set(dtypes.FLOATS) and not calls.autocast_dtype(gemm.x):
                call = calls.with_operands(
                    call, lambda v: v.to(gemm.x.dtype) if isinstance(v, Tensor) else v
                )
        return func(*call.args, **call.kwargs)

    def leave(self, output: object) -> None:
        leaves = [value for value in dispatcher.tree_leaves(output) if value is not None]
        known = [self._nodes.get(v) if isinstance(v, Tensor) else None for v in leaves]
        self.returned.setdefault(self.stack[-1], []).extend(known)
        self._run_in(self.stack[:-1])

    def enter(self, path: str, args: Args, kwargs: Kwargs) -> None:
        self._run_in((*self.stack, path))
        with dispatcher.no_function_modes():
            tokens = orders.first_tensor(args, kwargs)
            self.received.setdefault(path, None if tokens is None else self._node(tokens))

    def finish(self, args: Args, kwargs: Kwargs) -> None:
        """Take note of the run's own inputs, and of what is alive as it ends."""
        self.kept, first = set(self._nodes.values()), orders.first_tensor(args, kwargs)
        if first is not None and first in self._nodes:
            tensors = [v for v in dispatcher.tree_leaves((args, kwargs)) if isinstance(v, Tensor)]
            alike = [t for t in tensors if (t.shape, t.dtype) == (first.shape, first.dtype)]
            self.tokens = [self._nodes[t] for t in (first, *alike) if t in self._nodes]
            self.received[""] = self.tokens[0]

    def nodes_for(self, value: object) -> Any:
        if isinstance(value, Tensor):
            return self._node(value)
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = [self.nodes_for(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, dict):
            return {key: self.nodes_for(item) for key, item in value.items()}
        return value

    def _node(self, tensor: Tensor) -> Node:
        node = self._nodes.get(tensor) or self._nodes.get(dispatcher.local_shard(tensor))
        if node is None or (node.op != "placeholder" and isinstance(tensor, nn.Parameter)):
            with self.graph.inserting_after(self._last_input):
                node = self._last_input = self.graph.placeholder(f"input{len(self.inputs)}")
            node.meta["example_value"], self.inputs[node] = _without_values(tensor), tensor
            self._nodes[tensor] = node
        elif sharded.is_sharded(tensor) and not sharded.is_sharded(node.meta["example_value"]):
            node = self.graph.create_node("call_method", "from_local", (node,))
            node.meta["modules"] = self.stack
            self._register(node, tensor)
        # FSDP swaps parameters in for the call, and may touch one before it has put it in place.
        if isinstance(tensor, nn.Parameter) and id(tensor) not in self.owners:
            self.owners.update(owners_in(self.model))
            self._held += self.model.parameters()
        if self._keep and self.stack and self._keep(self.stack[-1]) and node not in self.values:
            self.values[node] = tensor if node in self.inputs else tensor.clone()
        return node

    def _register(self, node: Node, result: Any) -> None:
        if isinstance(result, Tensor):
            node.meta["example_value"] = _without_values(result)
            if self._nodes.get(result) not in self.inputs:  # a weight stays the input that it is
                self._nodes[result] = self._nodes[dispatcher.local_shard(result)] = node
        elif any(isinstance(item, Tensor) for item in _items(result)):
            pick = functools.partial(self.graph.call_function, operator.getitem)
            items = [pick((node, i)) for i in range(len(result))]
            for item, value in zip(items, result, strict=True):
                item.meta["modules"] = self.stack
                self._register(item, value)
            node.meta["example_value"] = tuple(item.meta.get("example_value") for item in items)


class RecordedView(GraphView):
    """One eager run. Its fake tensors have only a shape and a dtype."""

    whole, faithful = True, False

    def __init__(
        self, graph: Graph, tensors: dict[Node, Tensor], model: nn.Module | None, owners: Owners
    ) -> None:
        super().__init__([graph], tensors, [model] if model is not None else [], [owners])


def _without_values(tensor: Tensor) -> Tensor:
    if sharded.is_sharded(tensor):
        return tensor  # its placements matter
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if tensor.layout == torch.strided and 0 in tensor.stride():  # an expanded weight is still one
        strides = [s and t for s, t in zip(tensor.stride(), empty.stride(), strict=True)]
        empty = empty.as_strided(tensor.shape, strides)
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty


def _items(result: object) -> Sequence[object]:
    return result if isinstance(result, tuple | list) else (result,)


def record(
    model: nn.Module, inputs: Inputs, policy: Policy, keep: Callable[[str], bool] | None = None
) -> tuple[Recorder, object]:
    """Run the model as written, without any bound policy; return the record and its output.

    Other threads go on running it as it is set up.
    """
    contracts.intercept_functions(policy)
    recorder = Recorder(model, policy, keep)
    recorder.given = inputs
    with (
        patches.stance_of_this_thread("force_eager"),
        rehearsal(model, inputs) as (args, kwargs),
        around_each_forward(model, recorder.enter, recorder.leave),
    ):
        with unbound(), torch.no_grad(), dispatch.reference_only(), recorder:
            output = model(*args, **kwargs)
        recorder.finish(args, kwargs)
    leaves = [v for v in dispatcher.tree_leaves(output) if isinstance(v, Tensor)]
    recorder.graph.output(recorder.nodes_for(leaves))
    return recorder, output


def analysed(model: nn.Module, recorder: Recorder, policy: Policy) -> Context:
    """Find the sites in a record, and match the policy's rules to them."""
    context = Context(RecordedView(recorder.graph, recorder.inputs, model, recorder.owners), policy)
    runner.run(context, runner.ANALYSIS)
    return context


def survey(model: nn.Module, inputs: Inputs, policy: Policy) -> Context:
    """Return every site of the whole model."""
    model = nn_modules.uncompiled(model)
    return analysed(model, record(model, inputs, policy)[0], policy)
