"""On a GPU, nothing that happens at a kernel's first use may change a token's bits."""

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from fxprecision.kernels import dispatch, whole_rows
from fxprecision.kernels.body import choice
from tests.body.conftest import Body
from tests.support.helpers import FP32, randn


@pytest.fixture
def body(triton_device, monkeypatch):
    monkeypatch.setattr(choice, "_chosen", {})
    monkeypatch.setattr(dispatch, "_kernels", {})
    return Body("triton", triton_device)


@pytest.mark.filterwarnings("error::fxprecision.errors.KernelWarning")
@pytest.mark.parametrize("first", [0.0, torch.nan, 3e38, torch.finfo(FP32).min])
def test_the_check_does_not_depend_on_the_first_operands(body, first):
    with dispatch.observed() as served:
        body(torch.softmax, torch.full((2, 40), first), -1)
        body(F.layer_norm, torch.full((2, 40), first), [40])
    assert {call.kernel for call in served} == {"Triton"}


def test_a_kernel_that_fails_later_is_an_error_and_the_rest_go_on(body, monkeypatch):
    from fxprecision.kernels.gpu.body.launches import TritonKernels

    x, softmax = randn(3, 40, dtype=FP32), TritonKernels.softmax
    want = body(torch.sum, x, 1)
    monkeypatch.setattr(TritonKernels, "softmax", lambda *own: softmax(*own) * 1.01)
    with pytest.raises(RuntimeError, match="would change a token's bits in mid-run"):
        body(torch.softmax, x, -1)
    with dispatch.observed() as served:
        assert torch.equal(body(torch.sum, x, 1), want)
    assert [call.kernel for call in served] == ["Triton"]


def test_an_invariant_site_keeps_its_kernels_at_another_token_count(body, monkeypatch):
    x, weight = randn(40, 40, device=body.device), randn(5, 40, device=body.device)
    fxprecision.linear(x[:1], weight, kernel="triton", batch_invariant=True)
    monkeypatch.setattr("fxprecision.kernels.gpu.choice.Chooser.kernel", lambda *_, **__: 1 / 0)
    with pytest.raises(RuntimeError, match="would change a token's bits in mid-run"):
        fxprecision.linear(x, weight, kernel="triton", batch_invariant=True)


def test_rows_of_an_odd_vocabulary_are_aligned_for_log_softmax(monkeypatch):
    monkeypatch.setattr(whole_rows, "is_misaligned", lambda logits: logits.shape[-1] % 4 != 0)
    logits = randn(5, 1001, dtype=FP32)
    got = whole_rows.log_softmax(logits)
    assert got.stride(0) == 1004
    torch.testing.assert_close(got.double(), logits.double().log_softmax(-1), atol=2e-6, rtol=0)
    model = torch.nn.Sequential()
    model.add_module("lm_head", torch.nn.Linear(8, 1001))
    with pytest.warns(
        fxprecision.PrecisionWarning, match="no multiple of 4.*fxprecision.log_probs"
    ):
        fxprecision.apply(model, (torch.ones(2, 8),), policy="bitwise")
