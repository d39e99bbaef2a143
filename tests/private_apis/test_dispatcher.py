"""Modes, ops, tensor subclasses and the insides of modules."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from fxprecision._torch import autograd, dispatcher, dynamo_hints, nn_modules
from tests.private_apis.backends import len_of, seen_by_backend
from tests.support.helpers import BF16


def test_is_intercepted():
    assert not dispatcher.is_intercepted()
    for watcher in (torch.device("cpu"), FlopCounterMode(display=False), torch.profiler.profile()):
        with watcher:
            assert dispatcher.is_intercepted()


def test_assert_on_device():
    dispatcher.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the cause"):
        dispatcher.assert_on_device(torch.tensor(False), "the cause")


def test_op_names_and_arguments():
    assert (
        dispatcher.op_name(torch.ops.aten.add.Tensor)
        == dispatcher.op_name(torch.ops.aten.add)
        == "aten::add"
    )
    assert dispatcher.op_name(torch.add) is None
    assert dispatcher.op_arguments("aten::topk")[:2] == ["self", "k"]
    assert dispatcher.op_arguments("nobody::nothing") is None


def test_wrappers_and_plain_tensors():
    model, tensor = nn.Linear(1, 1), torch.ones(1, dtype=BF16)
    assert nn_modules.uncompiled(torch.compile(model)) is model
    assert dispatcher.local_shard(tensor) is tensor
    assert not dispatcher.is_wrapper(model.weight)
    assert dispatcher.is_wrapper(TwoTensor(tensor, tensor))
    assert dispatcher.empty_on_cpu((3, 2), (2, 1), BF16).resize_(1, 3, 2).stride() == (6, 2, 1)


def test_a_dtensor_gives_up_its_shard(tmp_path, monkeypatch):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        local = torch.ones(2, 3)
        shard = dispatcher.local_shard(
            DTensor.from_local(local, init_device_mesh("cpu", (1,)), [Shard(0)])
        )
        assert (type(shard), shard.data_ptr()) == (torch.Tensor, local.data_ptr())
    finally:
        torch.distributed.destroy_process_group()


def test_autograd_can_be_stepped_under_and_its_transforms_seen():
    x, seen = torch.ones(1, requires_grad=True), []
    with dispatcher.below_autograd():
        assert not torch.ops.aten.neg.default(x).requires_grad

    def function(x):
        seen.append((autograd.transforms_active(), dispatcher.is_proxying()))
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
        with dispatcher.faking([x]):
            assert dispatcher.is_fake(torch.ones(1))
        return type(x.shape[0]), dispatcher.size_hint(x.shape[0])

    assert seen_by_backend(look, lambda x: x + 1, torch.ones(5), dynamic=True) == [
        (torch.SymInt, 5)
    ]


def test_only_generates_own_compilation_counts_as_decoding():
    model = nn.Linear(1, 1)
    model._compiled_call = None  # as `generate` leaves it; test_later_edits.py runs the real one
    assert nn_modules.compiles_only_decoding(model)
    model.compile(backend="eager")
    assert not nn_modules.compiles_only_decoding(model)


def test_a_wrapper_subclass_reaches_the_dispatcher_and_a_mode_sees_its_ops():
    class Wrapper(torch.Tensor):
        __torch_function__ = dispatcher.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.full((1,), 7.0)

    class Seeing(dispatcher.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.last = func
            return func(*args, **(kwargs or {}))

    wrapper = dispatcher.wrapper_subclass(Wrapper, torch.ones(2, 3), BF16)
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
        assert not dispatcher.is_intercepted() and not dispatcher.has_dispatch_mode()
        with Counting() as mode:
            assert dispatcher.function_modes() == [mode]
            assert dispatcher.is_intercepted() and not dispatcher.is_intercepted(1)
            with dispatcher.no_function_modes():
                torch.ones(1)
            assert mode.calls == 0
        with dispatcher.ThreadsOwnMode():
            assert dispatcher.has_dispatch_mode()
            assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_ops_that_are_written_in_terms_of_others():
    x = torch.ones(2, 2)
    assert torch.equal(dispatcher.decomposition_of(torch.ops.aten.linear.default)(x, x), 2 * x)
    assert dispatcher.decomposition_of(torch.ops.aten.mm.default) is None
    assert dispatcher.decomposition_of(torch.ops.aten.native_batch_norm.default) is None
    assert dispatcher.argument_types(torch.ops.aten.pow_.Scalar) == ["Tensor", "number"]
    assert dispatcher.is_higher_order(torch.ops.higher_order.cond)
    assert not dispatcher.is_higher_order(torch.ops.aten.mm.default)


def test_the_parts_of_modules_and_tensors():
    model = nn.Sequential(nn.Linear(2, 2))
    layer = nn_modules.child_of(model, "0")
    assert (layer, nn_modules.child_of(model, "1")) == (model[0], None)
    assert nn_modules.own_tensor(layer, "weight") is layer.weight
    assert nn_modules.own_tensor(layer, "nothing") is None
    assert dispatcher.base_of(layer.weight[0]) is layer.weight
    assert dynamo_hints.is_users(len_of.__code__)
    assert not dynamo_hints.is_users(nn.Linear.forward.__code__)


def test_has_own_functions():
    from torch.nn.attention.bias import causal_lower_right

    tensors = (torch.ones(1), nn.Parameter(torch.ones(1)), causal_lower_right(1, 2))
    assert [dispatcher.has_own_functions(each) for each in tensors] == [False, False, True]


def test_before_next_call():
    model, seen = nn.Identity(), []
    with nn_modules.before_next_call(model, lambda *call: seen.append(call)):
        assert [model(1), model(2)] == [1, 2]
    assert seen == [((1,), {})]
