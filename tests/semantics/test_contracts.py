"""A downstream kernel that dictates dtypes, as FlashInfer's fused MoE does."""

import pytest
import torch

import fxprecision
from fxprecision.errors import PrecisionWarning
from tests.support.helpers import BF16, BOUND, FP16, FP32, Site, compiled, error, exact, randn


@torch.library.custom_op("fxtest::fused_moe", mutates_args=())
def fused_moe(
    routing_logits: torch.Tensor, routing_bias: torch.Tensor | None, x: torch.Tensor
) -> torch.Tensor:
    if routing_logits.dtype != FP32 or (routing_bias is not None and routing_bias.dtype != BF16):
        raise TypeError("wrong dtype")
    return routing_logits.clone() if routing_bias is None else routing_logits + routing_bias


fused_moe.register_fake(lambda logits, bias, x: logits.new_empty(logits.shape, dtype=FP32))


def contract(on_mismatch="cast", **arguments):
    arguments = arguments or {"routing_logits": "float32", "routing_bias": "bfloat16"}
    terms = {"op": "fxtest::fused_moe", "arguments": arguments, "on_mismatch": on_mismatch}
    return {"rules": [{"role": "router"}], "contracts": [terms]}


def layer(dtype, bias):
    def forward(module, x):
        return torch.ops.fxtest.fused_moe(
            module.proj(x).to(x.dtype), routing_bias=module.shift, x=x
        )

    return Site("proj", randn(8, 64, dtype=dtype), forward, shift=bias), randn(4, 64, dtype=dtype)


@pytest.fixture(params=["compiled", "applied"])
def run(request):
    def by_route(model, x, policy):
        with torch.no_grad():
            if request.param == "compiled":
                return compiled(model, policy=policy)(x)
            fxprecision.apply(model, (x,), policy=policy)
            out = model(x)
            assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), out)
            return out

    return by_route


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_op_gets_its_dtypes_and_its_gemm_is_a_router(run, dtype):
    model, x = layer(dtype, randn(8, dtype=FP32))
    with pytest.raises(TypeError, match="wrong dtype"):
        model(x)
    with pytest.warns(
        PrecisionWarning, match="'routing_bias' from float32 to bfloat16, which loses bits"
    ):
        out = run(model, x, contract())
    assert error(out, exact(x, model.proj.weight, model.shift.bfloat16())) < BOUND


@pytest.mark.filterwarnings("error::fxprecision.errors.PrecisionWarning")
@pytest.mark.parametrize("bias", [None, torch.ones(8, dtype=BF16)], ids=["none", "right"])
def test_none_and_right_dtypes_are_left_alone(run, bias):
    model, x = layer(BF16, bias)
    assert error(run(model, x, contract("error")), exact(x, model.proj.weight, bias)) < BOUND


@pytest.mark.filterwarnings("ignore::fxprecision.errors.PrecisionWarning")
def test_like_another_argument(run):
    model, x = layer(BF16, randn(8, dtype=FP16))
    out = run(model, x, contract(routing_logits="fp32", routing_bias="like:x"))
    assert error(out, exact(x, model.proj.weight, model.shift.bfloat16())) < BOUND


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (contract("error"), "needs 'routing_bias' in bfloat16, but it is float32"),
        (contract(routing_bais="bf16"), "did you mean 'routing_bias'"),
    ],
)
def test_errors_come_before_the_op_runs(run, policy, cause):
    with pytest.raises(Exception, match=cause):
        run(*layer(BF16, randn(8, dtype=FP32)), policy)
