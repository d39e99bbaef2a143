"""One test for each private torch API, so that a new release breaks here first."""

import ast
import inspect
import re
import threading
import uuid
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fxprecision import torch_private as private
from tests.support.helpers import BF16, head, randn


def test_each_entry_is_used_by_a_test_here():
    entries = set(private.__all__)
    for node in ast.parse(Path(private.__file__).read_text()).body:
        targets = node.targets if isinstance(node, ast.Assign) else [node]
        entries |= {getattr(each, "name", getattr(each, "id", "_")) for each in targets}
    used = set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))
    assert {name for name in entries - used if len(name) > 1 and name[0] != "_"} == set()


def seen_by_backend(look, function, *inputs, **options):
    seen = []
    torch.compile(function, backend=lambda m, _: seen.append(look(m.graph)) or m, **options)(
        *inputs
    )
    return seen


@private.constant
def _untraceable(word):
    return hex(hash(word.encode()))


def test_constant_and_specialised():
    def function(x, number):
        return x * len(_untraceable(str(private.specialised(number))))

    traced = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    assert all(torch.equal(traced(torch.ones(2), n), function(torch.ones(2), n)) for n in (0.5, 3))


def test_any_autocast():
    assert not private.any_autocast()
    with torch.autocast("cpu"):
        assert private.any_autocast()


def test_is_intercepted():
    assert not private.is_intercepted()
    for watcher in (torch.device("cpu"), FlopCounterMode(display=False), torch.profiler.profile()):
        with watcher:
            assert private.is_intercepted()


def test_assert_on_device():
    private.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the cause"):
        private.assert_on_device(torch.tensor(False), "the cause")


def test_op_names_and_arguments():
    assert (
        private.op_name(torch.ops.aten.add.Tensor)
        == private.op_name(torch.ops.aten.add)
        == "aten::add"
    )
    assert private.op_name(torch.add) is None
    assert private.op_arguments("aten::topk")[:2] == ["self", "k"]
    assert private.op_arguments("nobody::nothing") is None


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) * 2


def test_a_mode_can_be_pushed_inside_a_compiled_checkpoint():
    def inner(x):
        mode = Doubling()
        private.with_side_effects(lambda: mode.__enter__())
        assert private.current_function_mode() is mode
        x = x.neg()
        private.with_side_effects(lambda: mode.__exit__(None, None, None))
        return x

    function = torch.compile(
        lambda x: checkpoint(inner, x, use_reentrant=False), backend="eager", fullgraph=True
    )
    assert function(torch.ones(1)) == -2


def test_inline_only():
    def helper(x):
        return x + 1

    def skipped(x):
        for _ in range(1):
            torch._dynamo.graph_break()
        return helper(x)

    private.inline_only(helper)
    assert seen_by_backend(len_of, skipped, torch.ones(1)) == []
    assert seen_by_backend(len_of, lambda x: helper(x), torch.ones(1), fullgraph=True) == [3]


def len_of(graph):
    return len(graph.nodes)


def test_what_a_backend_can_learn_of_its_frame():
    model, x = nn.Sequential(head(randn(4, 8))), randn(2, 8)

    def look(graph):
        inputs = graph.find_nodes(op="placeholder")
        assert private.graph_being_compiled() is graph
        assert private.compile_id().count("_") == 1
        assert all(private.is_fake(node.meta["example_value"]) for node in inputs)
        with private.real_tensors():
            assert not private.is_fake(torch.ones(1))
        real = {id(private.real_input(node)) for node in inputs}
        return real, private.modules_around(inputs)[0], private.ends_in_graph_break()

    def broken(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y

    inputs = {id(x), id(model[0].lm_head.weight)}
    assert seen_by_backend(look, model, x) == [(inputs, model, False)]
    assert seen_by_backend(look, broken, x) == [(inputs, model, True)]
    assert private.graph_being_compiled() is None


def test_inductor_entry_points():
    assert "max_autotune" in private.inductor_options()
    assert private.inductor_patches("reduce-overhead", {}) == {"triton.cudagraphs": True}
    function = torch.compile(
        lambda x: x.t(), backend=lambda m, i: private.compile_with_inductor(m, i, {})
    )
    assert function(torch.ones(1, 2)).shape == (2, 1)
    private.reset_cuda_graphs()
    assert private.is_restart(torch._dynamo.exc.RestartAnalysis())
    assert not private.is_restart(ValueError())


def test_inductor_calls_a_function_in_place_of_an_op():
    with torch.library._scoped_library("direct_test", "DEF") as library:
        library.define("op.plain(Tensor x, int step=1) -> Tensor")
        library.impl("op.plain", lambda x, step=1: x + step, "CompositeExplicitAutograd")
        op = torch.ops.direct_test.op.plain
        private.call_directly_from_inductor(op, lambda x, step=1: x - step)
        assert torch.compile(lambda x: op(x, 2))(torch.zeros(1)) == -2


def test_wrappers_and_plain_tensors():
    model, tensor = nn.Linear(1, 1), torch.ones(1, dtype=BF16)
    assert private.uncompiled(torch.compile(model)) is model
    assert private.local_shard(tensor) is tensor
    assert not private.is_wrapper(model.weight)
    assert private.is_wrapper(TwoTensor(tensor, tensor))
    assert private.tree_leaves(private.tree_map(abs, {"a": [-1, (-2,)]})) == [1, 2]
    assert private.statically_known_true(True)
    assert private.empty_on_cpu((3, 2), (2, 1), BF16).resize_(1, 3, 2).stride() == (6, 2, 1)


def test_borrowed_dynamo_leaves_no_code_and_no_sizes_behind():
    def function(x):
        return x + 1

    graphs = []
    with private.borrowed_dynamo(lambda m, _: graphs.append(m) or m) as compile_:
        compile_(function)(torch.ones(3))
    assert len(graphs) == 1
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    assert seen_by_backend(len_of, function, torch.ones(5)) == [3]  # static: no size is an input


def test_a_dtensor_gives_up_its_shard(tmp_path, monkeypatch):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        local = torch.ones(2, 3)
        shard = private.local_shard(
            DTensor.from_local(local, init_device_mesh("cpu", (1,)), [Shard(0)])
        )
        assert (type(shard), shard.data_ptr()) == (torch.Tensor, local.data_ptr())
    finally:
        torch.distributed.destroy_process_group()


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, look):
        ctx.look = look
        return x + look()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.look(), None


def test_where_a_call_stands():
    x = torch.zeros(1, requires_grad=True)
    result = Noting.apply(x, private.in_backward)
    result.backward()
    assert (result, x.grad, private.is_function_node(result.grad_fn)) == (0, 1, True)
    assert (Noting.apply(x, private.in_function_forward), private.in_function_forward()) == (
        1,
        False,
    )
    assert private.user_line()[0] == __file__
    traced = torch.compile(
        lambda x: (Noting.apply(x, private.in_traced_function), private.in_traced_function()),
        backend="eager",
        fullgraph=True,
    )
    assert traced(x) == (1, False)


def test_blocks_that_a_backward_pass_repeats():
    counts = []

    def look():
        counts.append(len(list(private.recomputers(None, 1))))
        return 1

    x = torch.zeros(1, requires_grad=True)
    look()
    checkpoint(lambda x: x + look(), x, use_reentrant=False)
    Noting.apply(x, look)
    assert counts == [0, 1, 1]


def test_a_repeat_can_be_wrapped():
    order = []

    def wrap(repeat, *arguments):
        order.append("wrap")
        return repeat(*arguments)

    def look():
        order.append("body")
        for block, _ in private.recomputers():
            private.around_repeat(block, wrap)
        return 1

    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: (x + look()).sin(), x, use_reentrant=False).backward()
    Noting.apply(x, look).backward()
    assert order == ["body", "wrap", "body"] * 2


def test_autograd_can_be_stepped_under_and_its_transforms_seen():
    x, seen = torch.ones(1, requires_grad=True), []
    with private.below_autograd():
        assert not torch.ops.aten.neg.default(x).requires_grad

    def function(x):
        seen.append((private.transforms_active(), private.is_proxying()))
        return x.sum()

    function(x)
    torch.func.grad(function)(x)
    with torch.autograd.forward_ad.dual_level():
        function(x)
    make_fx(function)(x)
    assert seen == [(False, False), (True, False), (True, False), (False, True)]


def test_symbolic_sizes_and_their_fake_mode():
    def look(graph):
        (x,) = [v for n in graph.nodes if torch.is_tensor(v := n.meta.get("example_value"))][:1]
        with private.faking([x]):
            assert private.is_fake(torch.ones(1))
        return type(x.shape[0]), private.size_hint(x.shape[0])

    assert seen_by_backend(look, lambda x: x + 1, torch.ones(5), dynamic=True) == [
        (torch.SymInt, 5)
    ]


def test_a_frame_that_is_passed_through_leaves_its_callees_compiled():
    def callee(x):
        return x + 1

    def outer(x):
        return callee(x * 2) * 3

    private.pass_through(outer)
    assert seen_by_backend(len_of, outer, torch.ones(1)) == [3]


def test_a_mode_sees_a_checkpoint_and_knows_when_it_is_inside_one():
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result + 10 if private.is_checkpoint(func) else result

    def function(x):
        with Counting():
            inner = checkpoint(lambda x: x + int(private.in_nested_graph()), x, use_reentrant=False)
        return inner + 100 * int(private.in_nested_graph())

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)) == 11


def test_what_follows_a_graph_break_and_the_last_compilation():
    def function(x):
        x = x.tanh()
        private.graph_break()
        return (x @ x).sigmoid()

    words = seen_by_backend(lambda _: private.words_after_break(), function, torch.ones(1))[0]
    assert ({"@", "sigmoid"} <= words, "tanh" in words) == (True, False)
    seen = []
    with torch._dynamo.config.patch(recompile_limit=2):
        run = torch.compile(
            lambda x: -x, backend=lambda m, _: seen.append(private.is_last_compilation()) or m
        )
        run(torch.ones(1)), run(torch.ones(1, dtype=BF16))
    assert seen == [False, True]


def test_the_running_compiled_call_can_be_given_work_for_its_end():
    model, order = head(randn(4, 8)), []

    def look(_):
        target, at_the_end = private.outermost_compiled_call()
        at_the_end.append(lambda: order.append("end"))
        return target, list(order)

    assert seen_by_backend(look, model, randn(2, 8)) == [(model, [])]
    assert (order, private.outermost_compiled_call()) == (["end"], None)


def test_only_generates_own_compilation_counts_as_decoding():
    model = nn.Linear(1, 1)
    model._compiled_call = None  # as `generate` leaves it; test_later_edits.py runs the real one
    assert private.compiles_only_decoding(model)
    model.compile(backend="eager")
    assert not private.compiles_only_decoding(model)


def test_a_stance_holds_for_one_thread():
    # With no GPU, torch 2.11 crashes once the first thread that compiled has ended.
    torch.compile(torch.neg, backend="eager")(torch.ones(1))
    graphs = []
    function = torch.compile(lambda x: -x, backend=lambda m, _: graphs.append(m) or m)
    with private.stance_of_this_thread("force_eager"):
        function(torch.ones(1))
        assert not graphs
        other = threading.Thread(target=function, args=(torch.ones(1),))
        other.start()
        other.join()
    assert len(graphs) == 1


def test_a_wrapper_subclass_reaches_the_dispatcher_and_a_mode_sees_its_ops():
    class Wrapper(torch.Tensor):
        __torch_function__ = private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.full((1,), 7.0)

    class Seeing(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.last = func
            return func(*args, **(kwargs or {}))

    wrapper = private.wrapper_subclass(Wrapper, torch.ones(2, 3), BF16)
    with Seeing() as mode:
        result = wrapper.neg()
    assert (wrapper.shape, wrapper.dtype, result, mode.last) == (
        (2, 3),
        BF16,
        7,
        torch.ops.aten.neg.default,
    )


def test_the_stacks_of_modes():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    with torch.no_grad():
        assert not private.is_at_work() and not private.has_dispatch_mode()
        with Counting() as mode:
            assert private.function_modes() == [mode]
            assert private.is_at_work() and not private.is_intercepted(1)
            with private.no_function_modes():
                torch.ones(1)
            assert mode.calls == 0
        with private.ThreadsOwnMode():
            assert private.has_dispatch_mode()
            assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert private.is_at_work()


def test_dynamo_shows_hidden_calls_to_one_kind_of_mode_alone():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args) * 2 if func is torch.neg_ else func(*args, **(kwargs or {}))

    class Other(Doubling):
        pass

    def run(mode):
        def function(x):
            with mode():
                return torch.neg_(x)

        return torch.compile(function, backend="eager", fullgraph=True)(torch.ones(())).item()

    private.show_hidden_calls(Doubling, lambda function: function is torch.neg_)
    assert (run(Doubling), run(Other)) == (-2, -1)


def test_ops_that_are_written_in_terms_of_others():
    x = torch.ones(2, 2)
    assert torch.equal(private.decomposition_of(torch.ops.aten.linear.default)(x, x), 2 * x)
    assert private.decomposition_of(torch.ops.aten.mm.default) is None
    assert private.decomposition_of(torch.ops.aten.native_batch_norm.default) is None
    assert private.argument_types(torch.ops.aten.pow_.Scalar) == ["Tensor", "number"]
    assert private.is_higher_order(torch.ops.higher_order.cond)
    assert not private.is_higher_order(torch.ops.aten.mm.default)


def test_the_module_of_a_node_and_the_tensors_that_it_is_traced_on():
    model, ids, kinds = nn.Sequential(nn.Identity(), nn.Tanh()), [], []

    @torch.compiler.allow_in_graph
    def noted(x):
        kinds.append(type(x))
        return x.neg()

    def backend(graph, _):
        ids.extend(private.module_id_of(n) for n in graph.graph.nodes if "tanh" in str(n.target))
        return graph

    torch.compile(model, backend=backend)(torch.ones(1))
    torch.compile(lambda x: noted(x), backend="aot_eager")(torch.ones(1))
    assert ids == [id(model[1])]
    assert set(kinds) == set(private.TRACED_TENSORS)


def test_a_frame_that_is_compiled_beneath_eager_code():
    seen = []

    def backend(graph, _):
        seen.append(private.runs_eager_code())
        return graph

    def inner(x):
        return x.sin()

    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return inner(x)

    torch.compile(lambda x: x.cos(), backend=backend)(torch.ones(1))
    torch.compile(lambda x: skipped(x), backend=backend)(torch.ones(1))
    assert seen == [False, True]


def test_the_code_that_runs_a_compiled_graph():
    from torch._dynamo.backends.common import aot_autograd

    def in_a_graph():
        return any(private.runs_a_graph(each.frame.f_code) for each in inspect.stack(0))

    def compiler(graph, _):
        return lambda *inputs: seen.append(in_a_graph()) or graph(*inputs)

    seen = [in_a_graph()]
    torch.compile(lambda x: x.sin(), backend=aot_autograd(fw_compiler=compiler))(torch.ones(1))
    assert seen == [False, True]


def test_the_parts_of_modules_and_tensors():
    model = nn.Sequential(nn.Linear(2, 2))
    layer = private.child_of(model, "0")
    assert (layer, private.child_of(model, "1")) == (model[0], None)
    assert private.own_tensor(layer, "weight") is layer.weight
    assert private.own_tensor(layer, "nothing") is None
    assert private.base_of(layer.weight[0]) is layer.weight
    assert private.is_users(len_of.__code__)
    assert not private.is_users(nn.Linear.forward.__code__)


def test_inductor_calls_a_custom_pass_on_the_graph_before_autograd():
    class Pass(private.CustomGraphPass):
        def __call__(self, graph):
            self.targets = [node.target for node in graph.nodes]

        def uuid(self):
            return uuid.uuid4().hex  # no cache may skip it

    own = Pass()
    torch.compile(lambda x: x.t(), options={"pre_grad_custom_pass": own})(torch.ones(1, 2))
    assert "t" in own.targets


def test_hooked_recomputer():
    seen = []
    x = torch.ones(2, requires_grad=True)
    checkpoint(
        lambda x: seen.append(private.hooked_recomputer()) or x.sin(), x, use_reentrant=False
    )
    assert callable(seen[0].recompute_fn)
    assert private.hooked_recomputer() is None


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="an older torch")
def test_keep_chunked_losses_in_graphs(monkeypatch):
    def loss(x):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        return nn.functional.linear_cross_entropy(x.sin(), x, torch.arange(4), options=options)

    def chosen(graph, _):
        return graph

    monkeypatch.setattr(
        nn.LinearCrossEntropyOptions, "_adjust", nn.LinearCrossEntropyOptions._adjust
    )
    private.keep_chunked_losses_in_graphs("chosen")
    x = torch.randn(4, 8)
    assert torch.equal(torch.compile(loss, backend=chosen, fullgraph=True)(x), loss(x))


def test_outside_transforms():
    x, seen = torch.ones(2), []
    torch.func.grad(lambda y: seen.append((y, private.outside_transforms(y))) or y.sum())(x)
    assert seen[0][0] is not x
    assert seen[0][1] is x


def test_memory_format_of():
    x = torch.ones(2, 3, 4, 5)
    assert private.memory_format_of(x) == torch.contiguous_format
    assert private.memory_format_of(x.to(memory_format=torch.channels_last)) == torch.channels_last


def test_has_own_functions():
    from torch.nn.attention.bias import causal_lower_right

    tensors = (torch.ones(1), nn.Parameter(torch.ones(1)), causal_lower_right(1, 2))
    assert [private.has_own_functions(each) for each in tensors] == [False, False, True]


def test_around_wrapped_methods(monkeypatch):
    def chosen(graph, _, options):
        return graph

    kind = torch._dynamo.eval_frame.OptimizedModule
    monkeypatch.setattr(kind, "__getattr__", kind.__getattr__)
    private.around_wrapped_methods(chosen, lambda *given: given)
    model = nn.Linear(2, 2)
    wrapper = torch.compile(model, backend=chosen, options={"a": 1})
    assert wrapper.reset_parameters == (wrapper, {"a": 1}, model.reset_parameters)
    assert torch.compile(model, backend="eager").reset_parameters == model.reset_parameters


def test_before_next_call():
    model, seen = nn.Identity(), []
    with private.before_next_call(model, lambda *call: seen.append(call)):
        assert [model(1), model(2)] == [1, 2]
    assert seen == [((1,), {})]
