"""One test for each private torch API, so that a new release breaks here first."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fxprecision import torch_private as private
from tests.support.helpers import BF16, head, randn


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
