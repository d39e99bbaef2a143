"""Every form of a matmul gives a row the same bits, and no more error than torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.helpers import BF16, FP16, FP32, error, randn, slow

DTYPES = [BF16, FP32, slow(FP16)]


def assert_no_worse(got, function, *operands):
    """Compare with float64, allowing the error of torch's own kernel or of one rounding."""
    wide = [t.double() if torch.is_tensor(t) and t.is_floating_point() else t for t in operands]
    want, theirs = function(*wide), function(*operands)
    assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype)
    assert error(got, want) <= 1.1 * error(theirs, want) + 2e-7


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_in_every_form(body, dtype):
    x, weight = randn(20, 330, dtype=dtype), randn(40, 330, dtype=dtype)
    turned, experts = weight.T.contiguous(), torch.stack([weight * 2, weight, -weight])
    want = body(F.linear, x, weight)
    assert_no_worse(want, F.linear, x, weight)
    ends = torch.tensor([0, 19, 19], dtype=torch.int32)
    forms = {
        "alone": body(F.linear, x[3:4], weight)[0],
        "a vector": body(F.linear, x[3], weight),
        "strided": body(F.linear, x.view(4, 5, -1).transpose(0, 1), weight)[3, 0],
        "turned": body(torch.mm, x[:7], turned)[3],
        "mv": body(torch.mv, weight, x[3]),
        "weight first": body(lambda w, x: nn.Parameter(w, False) @ x.T, weight, x)[:, 3],
        "einsum": body(torch.einsum, "tk,nk->tn", x, weight)[3],
        "bmm": body(torch.bmm, x[:6].expand(3, -1, -1), experts.mT)[1, 3],
        "bmm, shared": body(torch.bmm, x.view(5, 4, -1), turned.expand(5, -1, -1))[0, 3],
        "bmm, a column": body(torch.bmm, experts, x[2:5, :, None])[1, :, 0],
        "grouped": body(torch._grouped_mm, x, experts.mT, ends)[3],
        "grouped, turned": body(torch._grouped_mm, x, experts.mT.contiguous(), ends)[3],
        "out=": body(lambda a, b: torch.mm(a, b, out=a.new_empty(0)), x, turned)[3],
    }
    assert [name for name, row in forms.items() if not torch.equal(row, want[3])] == []


@pytest.mark.parametrize("grad", [False, True])
def test_a_bias_is_added_before_the_rounding_whatever_the_strides(body, grad):
    x, weight, bias = randn(12, 96), randn(24, 96), randn(24)
    with torch.set_grad_enabled(grad):
        want = body(torch.addmm, bias, x, weight.T)
        strided = body(F.linear, x.view(3, 4, -1).transpose(0, 1), weight, bias)
        batched = body(torch.baddbmm, bias, x[None], weight.T[None])[0]
    assert_no_worse(want, F.linear, x, weight, bias)
    assert torch.equal(strided.transpose(0, 1).flatten(0, 1), want)
    assert torch.equal(batched, want)


def test_scaled_sums_and_an_addend_that_does_not_count(body):
    a, b, addend = randn(5, 64), randn(64, 16), randn(5, 16)

    def scaled(c, a, b):
        return torch.addmm(c, a, b, beta=0.5, alpha=3)

    assert_no_worse(body(scaled, addend, a, b), scaled, addend, a, b)
    ignored = body(torch.addmm, addend * torch.nan, a, b, beta=0)
    assert torch.equal(ignored, body(torch.mm, a, b))


def test_groups_that_are_empty_or_leave_rows_over(body):
    x, experts = randn(70, 48), randn(5, 48, 24)
    got = body(torch._grouped_mm, x, experts, torch.tensor([0, 33, 33, 34, 67], dtype=torch.int32))
    want = torch.cat([x[:33] @ experts[1], x[33:34] @ experts[3], x[34:67] @ experts[4]])
    assert error(got[:67], want) < 3e-3
    assert not got[67:].any()


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 6, 20), (6, 1, 4), {"groups": 6, "padding": 3}),
        ((2, 16, 20), (6, 8, 3), {"groups": 2, "stride": 2, "dilation": 2}),
        ((2, 3, 9, 8), (5, 3, 2, 3), {"padding": (1, 0), "stride": (2, 1)}),
    ],
)
def test_convolutions(body, shape, weight, options):
    def convolve(x, weight, bias):
        return (F.conv1d if x.dim() == 3 else F.conv2d)(x, weight, bias, **options)

    operands = randn(*shape), randn(*weight), randn(weight[0])
    got = body(convolve, *operands)
    assert_no_worse(got, convolve, *operands)
    assert torch.equal(body(convolve, operands[0][1:], *operands[1:]), got[1:])


@pytest.mark.parametrize("grad", [False, True])
def test_bad_operands_raise_torchs_own_error(body, grad):
    x, weight = randn(4, 32), randn(8, 32)
    with torch.set_grad_enabled(grad):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            body(F.linear, x, weight[:, :31])
        with pytest.raises(RuntimeError, match="dtype"):
            body(F.linear, x, weight.float())
        assert body(F.linear, x[:0], weight).shape == (0, 8)
        assert not body(F.linear, x[:, :0], weight[:, :0]).any()
