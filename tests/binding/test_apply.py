"""`apply` and `verify`: the policy holds where a backend alone would drop it."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxprecision
from fxprecision import CoverageError, PolicyError
from fxprecision._torch import dispatcher
from fxprecision.errors import PrecisionWarning
from fxprecision.report.bound import bindings_in
from tests.support.helpers import (
    BF16,
    BOUND,
    FP32,
    TinyMoE,
    compiled,
    error,
    exact,
    head,
    policy,
    randn,
    router,
    slow,
    tokens,
)  # fmt: skip

# These tests are about Dynamo, so the backend stops short of Inductor.
pytestmark = pytest.mark.usefixtures("aten_graphs")


def weights_of(op_calls, model):
    names = {p.data_ptr(): name for name, p in model.named_parameters()}
    return [names[call.weight.data_ptr()] for call in op_calls if call.spec.role != "grad"]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", slow("inductor"), "fxprecision"])
def test_apply_composes_with_any_backend(backend, op_calls):
    model, ids = TinyMoE(layers=1), tokens()
    fxprecision.apply(model, (ids,))
    function = torch.compile(model, backend=backend, fullgraph=True)
    op_calls.clear()
    with torch.no_grad():
        logits = function(ids)
        assert weights_of(op_calls, model) == ["layers.0.gate.weight", "lm_head.weight"]
        assert op_calls[0].tail == ("route" if backend == "fxprecision" else "store")
        assert op_calls[1].x.dtype == BF16
        assert error(logits.flatten(0, 1), exact(op_calls[1].x, model.lm_head.weight)) < BOUND
        fxprecision.verify(function, (ids,))


def test_past_the_recompile_limit():
    model = head(randn(40, 32))
    function, inputs = compiled(model, dynamic=False), [randn(n, 32) for n in range(2, 13)]
    assert [function(x).dtype for x in inputs] == [FP32] * 8 + [BF16] * 3
    fxprecision.verify(function, (inputs[0],))
    with pytest.raises(CoverageError, match=r"lm_head\.weight did not run under the policy"):
        fxprecision.verify(function, (inputs[-1],))
    fxprecision.apply(function, (inputs[0],))
    assert [function(x).dtype for x in inputs] == [FP32] * 11
    fxprecision.verify(function, (inputs[-1],))


@pytest.mark.parametrize("how", ["break", "per layer"])
def test_a_rule_for_one_of_three_layers_that_share_a_graph(op_calls, how):
    model, ids = TinyMoE(layers=3, breaks=how == "break"), tokens()
    first_only = policy(targets=["layers.0.gate"])
    for module in [model] if how == "break" else model.layers:
        module.compile(backend="fxprecision", options={"policy": first_only})
    with pytest.raises(Exception, match=r"treats layers\.0\.gate and layers\.1\.gate differently"):
        model(ids)
    fxprecision.apply(model, (ids,), policy=first_only)
    op_calls.clear()
    model(ids)
    assert weights_of(op_calls, model) == ["layers.0.gate.weight"]
    fxprecision.verify(model, (ids,))


def test_targets_in_one_whole_graph(op_calls):
    model, ids = TinyMoE(layers=3), tokens()
    function = compiled(model, policy=policy(targets=[r"re:layers\.[12]\.gate"], ignore=["*.2.*"]))
    function(ids)
    assert weights_of(op_calls, model) == ["layers.1.gate.weight"]
    sites = fxprecision.verify(function, (ids,)).sites
    assert [site.status for site in sites].count("applied") == 1


def test_a_graph_break_between_gate_and_top_k(op_calls):
    model, ids = TinyMoE(layers=2, split=True), tokens()
    assert "outside its graph" in fxprecision.explain(model, (ids,)).sites[0].reason
    function = compiled(model)
    with pytest.warns(PrecisionWarning, match="selection lies outside its graph"):
        function(ids)
    with pytest.raises(CoverageError, match=r"layers\.1\.gate\.weight did not run"):
        fxprecision.verify(function, (ids,))
    fxprecision.apply(model, (ids,))
    eager = model(ids)
    op_calls.clear()
    assert torch.equal(function(ids), eager)
    assert [call.x.dtype for call in op_calls] == [BF16] * 3
    fxprecision.verify(function, (ids,))


def test_verify_names_idle_targets_eager_models_and_other_policies():
    model, ids = TinyMoE(layers=1), tokens()
    with pytest.raises(CoverageError) as raised:
        fxprecision.verify(model, (ids,))
    assert len(pickle.loads(pickle.dumps(raised.value)).findings) == 2
    with pytest.warns(PrecisionWarning, match="match no router"):
        fxprecision.apply(model, (ids,), policy=policy(targets=["layer.0.gate"]))
    with pytest.raises(CoverageError, match=r"did you mean 'layers\.0\.gate'"):
        fxprecision.verify(model, (ids,))
    fxprecision.apply(model, (ids,), policy="native-lm-head")
    with pytest.raises(CoverageError, match="ran under the policy"):
        fxprecision.verify(model, (ids,), policy="fp32-lm-head")


def test_the_backend_follows_the_bound_policy_and_refuses_another():
    model, ids = TinyMoE(layers=1), tokens()
    fxprecision.apply(model, (ids,), policy="glm-4.5")
    assert compiled(model)(ids).dtype == BF16
    with pytest.raises(Exception, match="is bound to"):
        compiled(model, policy="accurate")(ids)


def test_the_handle_undoes_it_and_copies_are_independent():
    model, ids = TinyMoE(tied=True), tokens()
    function = compiled(model, policy={"rules": []})
    keys = list(model.state_dict())
    before = model(ids)
    signature = inspect.signature(model.lm_head.forward)
    attributes = [set(vars(module)) for module in model.modules()]
    handle = fxprecision.apply(model, (ids,))
    assert list(model.state_dict()) == keys
    assert inspect.signature(model.lm_head.forward) == signature
    bound = model(ids)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    handle.remove()
    handle.remove()
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(ids), before)
    assert function(ids).dtype == BF16
    model.embed.weight.data.zero_()
    for twin in copies:
        assert twin.lm_head.weight is twin.embed.weight
        assert torch.equal(twin(ids), bound)


def test_a_bound_layer_can_be_called_alone_and_an_error_leaves_no_mode_on():
    model, ids = TinyMoE(layers=1), tokens()
    fxprecision.apply(model, (ids,))
    assert (
        model.lm_head(model.hidden(ids)).dtype == model.layers[0].gate(randn(2, 32)).dtype == FP32
    )
    with pytest.raises(ValueError, match=r"\[\.\.\., K\]"):
        model.layers[0](randn(2, 31))
    assert dispatcher.current_function_mode() is None


def test_a_bound_upcast_makes_no_copy_of_the_weight(op_calls):
    model = head(randn(4096, 64), lambda m, x: x.float() @ m.lm_head.weight.float().T)
    x = randn(2, 64)
    fxprecision.apply(model, (x,))
    with torch.profiler.profile(profile_memory=True) as profile:
        model(x)
    assert max(event.cpu_memory_usage for event in profile.events()) < 4096 * 64
    assert (op_calls[-1].x.dtype, op_calls[-1].weight.dtype) == (BF16, BF16)


def test_convert_weights():
    model, ids = TinyMoE(tied=True).float(), tokens()
    gate = model.layers[0].gate.weight
    original = gate.data.normal_().clone()
    both = {"rules": [{"role": role, "weight_dtype": "bf16"} for role in ("router", "lm_head")]}
    with pytest.raises(PolicyError, match=r"tied to embed\.weight"):
        fxprecision.apply(model, (ids,), policy=both, convert_weights=True)
    assert gate.dtype == FP32
    assert (type(model), bindings_in(model)) == (TinyMoE, [])
    with fxprecision.apply(model, (ids,), policy=policy(weight_dtype="bf16")):
        want = model(ids)
    with fxprecision.apply(model, (ids,), policy=policy(weight_dtype="bf16"), convert_weights=True):
        assert model.layers[0].gate.weight is gate
        assert gate.dtype == BF16
        assert torch.equal(model(ids), want)
    assert torch.equal(gate, original)


@pytest.mark.parametrize("route", ["compiled", "applied", "both"])
def test_an_all_zero_router_under_checkpointing_picks_the_same_experts_twice(route):
    def inner(module, x):
        weights, ids = module.gate(x).softmax(-1).topk(2)
        return (module.experts[ids] * weights.to(x.dtype)[..., None]).sum(1), ids

    model = router(torch.zeros(8, 32, dtype=BF16), lambda m, x: inner(m, x), experts=randn(8, 32))
    outer = torch.nn.Sequential(model)
    outer.forward = lambda x: checkpoint(model, x, use_reentrant=False)
    x = randn(4, 32)
    if route != "compiled":
        fxprecision.apply(outer, (x,))
    function = outer if route == "applied" else compiled(outer, fullgraph=True)
    out, ids = function(x)
    out.float().sum().backward()
    weight = torch.zeros(8, 32, dtype=torch.float64, requires_grad=True)
    chosen = F.linear(x.double(), weight).softmax(-1).gather(1, ids)
    (model.experts[ids] * chosen[..., None]).sum().backward()
    assert error(model.gate.weight.grad, weight.grad) < 1e-2
    fxprecision.verify(function, (x,))


def test_bound_logits_can_be_changed_in_place_while_training_and_under_inference_mode():
    model, x = head(randn(40, 32), lambda m, x: m.lm_head(x).div_(2)), randn(2, 3, 32)
    with torch.inference_mode():
        want = compiled(model)(x)
        fxprecision.apply(model, (x,))
        assert torch.equal(model(x), want)
    model(x).sum().backward()
    assert error(model.lm_head.weight.grad[0], x.double().sum((0, 1)) / 2) < 4e-3


def test_a_compiled_step_names_layers_by_their_place_in_the_model(op_calls):
    model, ids = TinyMoE(), tokens()
    compiled(lambda: model(ids, ids), policy=policy(targets=["layers.1.gate"]))()
    assert weights_of(op_calls, model) == ["layers.1.gate.weight"]
