"""How Dynamo traces our code, and what a backend can learn from it."""

import inspect
import uuid

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fxprecision._torch import compilation, dispatcher, dynamo_hints
from tests.private_apis.backends import len_of, seen_by_backend
from tests.support.helpers import BF16, head, randn


@dynamo_hints.constant
def _untraceable(word):
    return hex(hash(word.encode()))


def test_constant_and_specialised():
    def function(x, number):
        return x * len(_untraceable(str(dynamo_hints.specialised(number))))

    traced = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    assert all(torch.equal(traced(torch.ones(2), n), function(torch.ones(2), n)) for n in (0.5, 3))


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) * 2


def test_a_mode_can_be_pushed_inside_a_compiled_checkpoint():
    def inner(x):
        mode = Doubling()
        dynamo_hints.with_side_effects(lambda: mode.__enter__())
        assert dispatcher.current_function_mode() is mode
        x = x.neg()
        dynamo_hints.with_side_effects(lambda: mode.__exit__(None, None, None))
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

    dynamo_hints.inline_only(helper)
    assert seen_by_backend(len_of, skipped, torch.ones(1)) == []
    assert seen_by_backend(len_of, lambda x: helper(x), torch.ones(1), fullgraph=True) == [3]


def test_what_a_backend_can_learn_of_its_frame():
    model, x = nn.Sequential(head(randn(4, 8))), randn(2, 8)

    def look(graph):
        inputs = graph.find_nodes(op="placeholder")
        assert compilation.graph_being_compiled() is graph
        assert compilation.compile_id().count("_") == 1
        assert all(dispatcher.is_fake(node.meta["example_value"]) for node in inputs)
        with dispatcher.real_tensors():
            assert not dispatcher.is_fake(torch.ones(1))
        real = {id(compilation.real_input(node)) for node in inputs}
        return real, compilation.modules_around(inputs)[0], compilation.ends_in_graph_break()

    def broken(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y

    inputs = {id(x), id(model[0].lm_head.weight)}
    assert seen_by_backend(look, model, x) == [(inputs, model, False)]
    assert seen_by_backend(look, broken, x) == [(inputs, model, True)]
    assert compilation.graph_being_compiled() is None


def test_inductor_entry_points():
    assert "max_autotune" in compilation.inductor_options()
    assert compilation.inductor_patches("reduce-overhead", {}) == {"triton.cudagraphs": True}
    function = torch.compile(
        lambda x: x.t(), backend=lambda m, i: compilation.compile_with_inductor(m, i, {})
    )
    assert function(torch.ones(1, 2)).shape == (2, 1)
    compilation.reset_cuda_graphs()
    assert compilation.is_restart(torch._dynamo.exc.RestartAnalysis())
    assert not compilation.is_restart(ValueError())


def test_a_frame_that_is_passed_through_leaves_its_callees_compiled():
    def callee(x):
        return x + 1

    def outer(x):
        return callee(x * 2) * 3

    dynamo_hints.pass_through(outer)
    assert seen_by_backend(len_of, outer, torch.ones(1)) == [3]


def test_a_mode_sees_a_checkpoint_and_knows_when_it_is_inside_one():
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result + 10 if dynamo_hints.is_checkpoint(func) else result

    def function(x):
        with Counting():
            inner = checkpoint(
                lambda x: x + int(dynamo_hints.in_nested_graph()), x, use_reentrant=False
            )
        return inner + 100 * int(dynamo_hints.in_nested_graph())

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)) == 11


def test_what_follows_a_graph_break_and_the_last_compilation():
    def function(x):
        x = x.tanh()
        dynamo_hints.graph_break()
        return (x @ x).sigmoid()

    words = seen_by_backend(lambda _: compilation.words_after_break(), function, torch.ones(1))[0]
    assert ({"@", "sigmoid"} <= words, "tanh" in words) == (True, False)
    seen = []
    with torch._dynamo.config.patch(recompile_limit=2):
        run = torch.compile(
            lambda x: -x, backend=lambda m, _: seen.append(compilation.is_last_compilation()) or m
        )
        run(torch.ones(1)), run(torch.ones(1, dtype=BF16))
    assert seen == [False, True]


def test_the_running_compiled_call_can_be_given_work_for_its_end():
    model, order = head(randn(4, 8)), []

    def look(_):
        target, at_the_end = compilation.outermost_compiled_call()
        at_the_end.append(lambda: order.append("end"))
        return target, list(order)

    assert seen_by_backend(look, model, randn(2, 8)) == [(model, [])]
    assert (order, compilation.outermost_compiled_call()) == (["end"], None)


def test_the_module_of_a_node_and_the_tensors_that_it_is_traced_on():
    model, ids, kinds = nn.Sequential(nn.Identity(), nn.Tanh()), [], []

    @torch.compiler.allow_in_graph
    def noted(x):
        kinds.append(type(x))
        return x.neg()

    def backend(graph, _):
        ids.extend(
            compilation.module_id_of(n) for n in graph.graph.nodes if "tanh" in str(n.target)
        )
        return graph

    torch.compile(model, backend=backend)(torch.ones(1))
    torch.compile(lambda x: noted(x), backend="aot_eager")(torch.ones(1))
    assert ids == [id(model[1])]
    assert set(kinds) == set(dispatcher.TRACED_TENSORS)


def test_a_frame_that_is_compiled_beneath_eager_code():
    seen = []

    def backend(graph, _):
        seen.append(compilation.runs_eager_code())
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
        return any(dynamo_hints.runs_a_graph(each.frame.f_code) for each in inspect.stack(0))

    def compiler(graph, _):
        return lambda *inputs: seen.append(in_a_graph()) or graph(*inputs)

    seen = [in_a_graph()]
    torch.compile(lambda x: x.sin(), backend=aot_autograd(fw_compiler=compiler))(torch.ones(1))
    assert seen == [False, True]


def test_inductor_calls_a_custom_pass_on_the_graph_before_autograd():
    class Pass(compilation.CustomGraphPass):
        def __call__(self, graph):
            self.targets = [node.target for node in graph.nodes]

        def uuid(self):
            return uuid.uuid4().hex  # no cache may skip it

    own = Pass()
    torch.compile(lambda x: x.t(), options={"pre_grad_custom_pass": own})(torch.ones(1, 2))
    assert "t" in own.targets
