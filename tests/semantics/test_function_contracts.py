"""Contracts on Python functions, with FlashInfer's real signatures, and contracts never met."""

import ast
import importlib.metadata
import pickle
import sys
import types

import pytest
import torch

import fxprecision
from fxprecision import CoverageError, Policy, PolicyError, PrecisionWarning
from tests.support.helpers import BF16, BOUND, FP32, Site, compiled, error, exact, randn, router

ARGUMENTS = {"routing_logits": "float32", "routing_bias": "bfloat16"}


def fused_moe(routing_logits, routing_bias, *, scale=1):
    if (routing_logits.dtype, routing_bias.dtype) != (FP32, BF16):
        raise TypeError("wrong dtype")
    return (routing_logits + routing_bias) * scale


def never_called(routing_logits, routing_bias):
    raise AssertionError


def forward(module, x):
    return fused_moe(module.proj(x), routing_bias=module.shift)


def layer(call=forward):
    return Site("proj", randn(8, 128), call, shift=randn(8, dtype=FP32)), randn(4, 128)


def policy(on_mismatch="cast", **name):
    contract = {**name, "arguments": ARGUMENTS, "on_mismatch": on_mismatch}
    return {"rules": [{"role": "router"}], "contracts": [contract]}


OWN = policy(function=f"{__name__}.fused_moe")


def test_a_function_gets_its_dtypes_and_its_gemm_is_a_router(aten_graphs):
    model, x = layer()
    with pytest.warns(PrecisionWarning, match="loses bits"):
        handle = fxprecision.apply(model, (x,), policy=OWN)
    want = exact(x, model.proj.weight, model.shift.bfloat16())
    for run in (model, compiled(model, fullgraph=True), pickle.loads(pickle.dumps(model))):
        assert error(run(x), want) < BOUND
    assert fxprecision.verify(model, (x,)).sites[0].status == "applied"
    with pytest.raises(TypeError, match="wrong dtype"):  # other callers are left alone
        fused_moe(x, x)
    handle.remove()
    with pytest.raises(TypeError, match="wrong dtype"):
        model(x)


def test_loading_imports_nothing_and_keeps_the_meaning():
    loaded = Policy.load(policy(function="this:s"))
    assert "this" not in sys.modules
    assert Policy.load(loaded.to_dict()) == loaded != Policy.load(policy(op="this.s"))
    with pytest.raises(PolicyError, match="not both"):
        Policy.load(policy(function="a.b", op="a::b"))


@torch.library.custom_op("fxtest::idle_moe", mutates_args=())
def idle_moe(routing_logits: torch.Tensor, routing_bias: torch.Tensor) -> torch.Tensor:
    return routing_logits + routing_bias


@pytest.mark.parametrize("how", ["apply", "backend"])
@pytest.mark.parametrize(
    "name",
    [
        {"op": "fxtest::fused_meo"},
        {"op": "fxtest::idle_moe"},
        {"function": "no_such_package.moe"},
        {"function": f"{__name__}.never_called"},
    ],
    ids=["unknown op", "idle op", "unknown function", "idle function"],
)
def test_a_contract_that_never_met_its_op_is_told_of(name, how, aten_graphs):
    message, x = f"never met {next(iter(name.values()))}", randn(4, 128)

    def prepared(remedy):
        torch.compiler.reset()
        model, own = router(randn(8, 128)), policy(remedy, **name)
        if how == "apply":
            fxprecision.apply(model, (x,), policy=own)
        else:
            (model := compiled(model, policy=own))(x)
        return model

    with pytest.warns(PrecisionWarning, match=message):
        model = prepared("cast")
    with pytest.raises(CoverageError, match=message), fxprecision.watch(model):
        model(x)
    with pytest.raises(Exception, match=message):  # Dynamo wraps a backend's error
        prepared("error")


@pytest.mark.trainers
@pytest.mark.parametrize(
    "kind",
    ["bf16", "fp8_per_tensor_scale", "fp8_block_scale", "fp4_block_scale", "mxint4_block_scale"],
)
def test_flashinfers_entry_points(kind, monkeypatch):
    """Its kernels need a GPU, so each gets its real signature and a body that checks dtypes."""
    path = importlib.metadata.distribution("flashinfer-python").locate_file("flashinfer")
    source, name = ast.parse((path / "fused_moe/core.py").read_text()), f"trtllm_{kind}_moe"
    (found,) = (node for node in source.body if getattr(node, "name", "") == name)
    parameters = [each.arg for each in found.args.args]
    package = types.ModuleType("flashinfer")
    package.fused_moe = module = types.ModuleType("flashinfer.fused_moe")
    for each in (package, module):
        monkeypatch.setitem(sys.modules, each.__name__, each)
    module.check = getattr(fused_moe, "__wrapped__", fused_moe)
    body = "return check(routing_logits, routing_bias)"
    exec(f"def {name}({', '.join(parameters)}): {body}", vars(module))

    def call(m, x):
        given = {"routing_logits": m.proj(x), "routing_bias": m.shift}
        return getattr(module, name)(*(given.get(each) for each in parameters))

    model, x = layer(call)
    with pytest.warns(PrecisionWarning, match="loses bits"):
        fxprecision.apply(model, (x,), policy=policy(function=f"flashinfer.fused_moe.{name}"))
    assert error(model(x), exact(x, model.proj.weight, model.shift.bfloat16())) < BOUND
