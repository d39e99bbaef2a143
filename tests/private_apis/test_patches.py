"""Each patch of torch takes effect, and only where it should."""

import threading

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxprecision._torch import patches
from tests.private_apis.backends import len_of, seen_by_backend


def test_inductor_calls_a_function_in_place_of_an_op():
    with torch.library._scoped_library("direct_test", "DEF") as library:
        library.define("op.plain(Tensor x, int step=1) -> Tensor")
        library.impl("op.plain", lambda x, step=1: x + step, "CompositeExplicitAutograd")
        op = torch.ops.direct_test.op.plain
        patches.call_directly_from_inductor(op, lambda x, step=1: x - step)
        assert torch.compile(lambda x: op(x, 2))(torch.zeros(1)) == -2


def test_borrowed_dynamo_leaves_no_code_and_no_sizes_behind():
    def function(x):
        return x + 1

    graphs = []
    with patches.borrowed_dynamo(lambda m, _: graphs.append(m) or m) as compile_:
        compile_(function)(torch.ones(3))
    assert len(graphs) == 1
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    assert seen_by_backend(len_of, function, torch.ones(5)) == [3]  # static: no size is an input


def test_a_stance_holds_for_one_thread():
    # With no GPU, torch 2.11 crashes once the first thread that compiled has ended.
    torch.compile(torch.neg, backend="eager")(torch.ones(1))
    graphs = []
    function = torch.compile(lambda x: -x, backend=lambda m, _: graphs.append(m) or m)
    with patches.stance_of_this_thread("force_eager"):
        function(torch.ones(1))
        assert not graphs
        other = threading.Thread(target=function, args=(torch.ones(1),))
        other.start()
        other.join()
    assert len(graphs) == 1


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

    patches.show_hidden_calls(Doubling, lambda function: function is torch.neg_)
    assert (run(Doubling), run(Other)) == (-2, -1)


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
    patches.keep_chunked_losses_in_graphs("chosen")
    x = torch.randn(4, 8)
    assert torch.equal(torch.compile(loss, backend=chosen, fullgraph=True)(x), loss(x))


def test_around_wrapped_methods(monkeypatch):
    def chosen(graph, _, options):
        return graph

    kind = torch._dynamo.eval_frame.OptimizedModule
    monkeypatch.setattr(kind, "__getattr__", kind.__getattr__)
    patches.around_wrapped_methods(chosen, lambda *given: given)
    model = nn.Linear(2, 2)
    wrapper = torch.compile(model, backend=chosen, options={"a": 1})
    assert wrapper.reset_parameters == (wrapper, {"a": 1}, model.reset_parameters)
    assert torch.compile(model, backend="eager").reset_parameters == model.reset_parameters
