"""The C++ kernel as other processors run it. Instructions that this one lacks are emulated."""

import platform
from pathlib import Path

import pytest
import torch

import fxprecision
from fxprecision.kernels import dispatch
from fxprecision.kernels.body import choice
from fxprecision.kernels.cpu import build
from tests.body import test_attention, test_matmuls, test_other_ops
from tests.body.conftest import Body
from tests.kernels import test_kernels
from tests.kernels.test_kernels import operands
from tests.ops import test_gradients
from tests.support.helpers import BF16, BOUND, FP16, FP32, error, exact, slow

HERE = Path(__file__).parent
ON_CPU = ("auto", "cpu")
TARGETS = {
    "SSE2": "-march=x86-64",
    "AVX2": "-march=x86-64-v3",
    "AVX-512": "-march=x86-64-v3 -DVECTOR_LANES=16 -Wno-psabi",
    "AVX-512 BF16": "-march=x86-64-v3 -DVECTOR_LANES=16 -Wno-psabi",
    "AMX": f"-march=x86-64-v3 -DVECTOR_LANES=16 -DEMULATE_AMX=<emulated_amx.h> -I{HERE} -Wno-psabi",
}
if "__AVX512F__" in build._compiler(build.TARGET)[1]:  # it builds in a third of the time
    TARGETS = {name: flags.replace("v3 -D", "v4 -D") for name, flags in TARGETS.items()}

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 targets")


@pytest.fixture(autouse=True)
def _built_for(monkeypatch, target):
    monkeypatch.setattr(build, "TARGET", TARGETS[target])
    monkeypatch.setattr(build, "packs", lambda: target == "AVX-512 BF16")
    monkeypatch.setattr(dispatch, "_kernels", {})
    monkeypatch.setattr(choice, "_chosen", {})
    with dispatch.observed() as served:
        yield
    assert {call.kernel for call in served} == {"C++"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_bf16_weight_on_other_processors(target):
    for dtypes in ((BF16, BF16), (FP32, BF16), (FP16, BF16)):
        test_kernels.test_linear_on_seeded_random_shapes(ON_CPU, dtypes)
    test_kernels.test_route(ON_CPU, "odd-groups", 19, 96, BF16)
    test_kernels.test_ties_go_to_the_lowest_id_and_nan_ranks_first(ON_CPU, 1)
    test_kernels.test_batch_invariance_bit_for_bit(ON_CPU, BF16)
    test_kernels.test_the_cpu_kernel_on_a_head_at_a_decode_batch(17)
    test_gradients.test_linear(ON_CPU, (BF16, BF16))
    for shape in ((70, 300, 1100), (530, 45, 70)):
        x, weight = operands(*shape, "cpu", FP32, BF16)
        x[-1, 0], weight[0, 1] = torch.nan, torch.inf  # and must not linger in scratch space
        for left in (x, x.bfloat16(), x.T.contiguous().T):
            for right in (weight, weight.T.contiguous().T):
                got, want = fxprecision.linear(left, right), exact(left, right)
                assert error(got[:-1, 1:], want[:-1, 1:]) < BOUND
                assert torch.equal(got[:-1, 0].double(), want[:-1, 0])
                assert got[-1].isnan().all()


@pytest.mark.parametrize("target", ["SSE2", "AVX2"])
def test_fp16_on_other_processors(target):
    test_kernels.test_linear_on_seeded_random_shapes(ON_CPU, (FP16, FP16))
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(FP16)[:, None]
    x = torch.tensor([[1.0], [1 + 2**-11], [0.37]])
    got = fxprecision.linear(x, every_half, out_dtype=FP16)
    torch.testing.assert_close(
        got, (x * every_half.float().T).half(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("target", ["AVX2", "AMX", slow("SSE2"), slow("AVX-512 BF16")])
def test_the_body_on_other_processors(target):
    body = Body(*ON_CPU)
    test_matmuls.test_a_row_has_the_same_bits_in_every_form(body, BF16)
    test_matmuls.test_groups_that_are_empty_or_leave_rows_over(body)
    test_attention.test_masks_padding_and_decoding_are_forms_of_one_computation(body, BF16)
    test_attention.test_attention_that_is_written_out(body, BF16, 4)
    test_other_ops.test_sums_and_softmax_follow_neither_order_nor_masked_terms(body)
    test_other_ops.test_reductions(body, "layer_norm", BF16)
