"""A query's result depends only on the keys that it sees, fused or written out."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from fxprecision.binding import body_mode
from tests.body.test_matmuls import DTYPES, assert_no_worse
from tests.support.helpers import BF16, FP32, error, randn, slow

LENGTH = 75
attend = F.scaled_dot_product_attention


def heads(dtype=BF16, depth=24, width=24):
    sizes = ((2, depth), (1, depth), (1, width))
    return [randn(1, count, LENGTH, size, dtype=dtype) for count, size in sizes]


def band(window=LENGTH):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().triu(1 - window)


def as_bias(mask, dtype):
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def grouped(q, k, v, mask=None, **options):
    return attend(q, k, v, mask, enable_gqa=True, **options)


def padded(tensor, before, after):
    junk = [
        randn(1, tensor.shape[1], n, tensor.shape[3], dtype=tensor.dtype) for n in (before, after)
    ]
    return torch.cat([junk[0], tensor, junk[1]], 2)


@pytest.mark.parametrize("dtype", [BF16, slow(FP32)])
def test_masks_padding_and_decoding_are_forms_of_one_computation(body, dtype):
    q, k, v = heads(dtype, width=40)
    want = body(grouped, q, k, v, is_causal=True)
    even = [F.pad(t, (0, 16)) for t in (q, k)]  # torch's fused kernel takes only equal widths
    assert_no_worse(want, lambda *own: grouped(*own, is_causal=True, scale=24**-0.5), *even, v)
    wider = [padded(t, 5, 9) for t in (q, k, v)]
    mask = F.pad(band(), (5, 9, 5, 9))
    repeated = [t.expand(-1, 2, -1, -1).contiguous() for t in (k, v)]
    forms = {
        "padded": body(grouped, *wider, mask)[:, :, 5:-9],
        "a bias": body(grouped, *wider, as_bias(mask, dtype))[:, :, 5:-9],
        "repeated heads": body(attend, q, *repeated, band()),
        "three axes": body(attend, q[0], k[0], v[0], is_causal=True)[None],
    }
    assert [name for name, got in forms.items() if not torch.equal(got, want)] == []
    decoded = body(grouped, q[:, :, 70:71], k[:, :, :71], v[:, :, :71])
    static = body(grouped, q[:, :, 60:71], k, v, band()[60:71])
    assert torch.equal(decoded, want[:, :, 70:71])
    assert torch.equal(static, want[:, :, 60:71])


def test_a_sliding_window_against_a_cache_that_has_dropped_old_keys(body):
    q, k, v = heads()
    want = body(grouped, q, k, v, band(67))
    assert_no_worse(want, grouped, q, k, v, band(67))
    for last in (67, 70, 74):
        kept = slice(last - 66, last + 1)
        decoded = body(grouped, q[:, :, last, None], k[:, :, kept], v[:, :, kept])
        assert torch.equal(decoded, want[:, :, last, None])


def test_packed_sequences_and_a_bias_for_each_head(body):
    q, k, v = heads()
    mask, bias = band(), randn(1, 2, LENGTH, LENGTH)
    mask[7:, :7] = False
    bias = bias.masked_fill(~mask, -torch.inf)
    want = body(grouped, q, k, v, bias, scale=0.3)
    assert_no_worse(want, lambda *own: grouped(*own, scale=0.3), q, k, v, bias)
    alone = body(grouped, *(t[:, :, 7:] for t in (q, k, v)), bias[..., 7:, 7:], scale=0.3)
    assert torch.equal(alone, want[:, :, 7:])


def test_a_query_that_sees_nothing_gives_zeros_and_a_nan_stays_in_its_row(body):
    q, k, v = (t[:, :, :20].clone() for t in heads())
    mask = band()[:20, :20].clone()
    mask[2], q[0, 0, 4, 0] = False, torch.nan
    got = body(grouped, q, k, v, mask)
    assert not got[:, :, 2].any()
    assert got.isnan().any(-1).nonzero().tolist() == [[0, 0, 4]]


def with_sinks_and_softcap(q, k, v, bias, sinks):
    scores = torch.tanh(q @ k.mT * 0.2 / 5) * 5 + bias
    scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return (
        scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32))[..., :-1].to(v.dtype)
        @ v
    )


@pytest.mark.parametrize("rank", [2, 3, 4])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_that_is_written_out(body, dtype, rank):
    q, k, v = (t[:, :1] for t in heads(dtype))
    sink, mask = torch.tensor(0.5, dtype=dtype), F.pad(band(67), (5, 9, 5, 9))

    def run(q, k, v, mask):
        given = [t.view(t.shape[-rank:]) for t in (q, k, v)]
        return body(with_sinks_and_softcap, *given, as_bias(mask, dtype), sink).flatten(0, -2)

    want = run(q, k, v, band(67))
    exact = with_sinks_and_softcap(*(t.double() for t in (q, k, v, as_bias(band(67), dtype), sink)))
    assert error(want, exact[0, 0]) < (1e-6 if dtype == torch.float32 else 1e-2)
    assert torch.equal(run(*(padded(t, 5, 9) for t in (q, k, v)), mask)[5:-9], want)
    decoded = run(q[:, :, 70:71], k[:, :, 4:71], v[:, :, 4:71], band(67)[70:71, 4:71])
    assert torch.equal(decoded, want[70:71])


def test_gradients_are_torchs_and_reach_the_bias(body):
    operands = [t[:, :, :20].requires_grad_() for t in heads()]
    operands.append(randn(1, 2, 20, 20).requires_grad_())
    got, want, grad = body(grouped, *operands), grouped(*operands), randn(1, 2, 20, 24)
    with torch.no_grad():
        assert torch.equal(got, body(grouped, *operands))
    pairs = zip(*(torch.autograd.grad(out, operands, grad) for out in (got, want)), strict=True)
    assert all(error(ours, theirs) < 1e-2 for ours, theirs in pairs)


def packed(lengths, window=10**6):
    """Return the spans of a packed row, and the mask that they stand for."""
    stop = torch.arange(1, sum(lengths) + 1)
    first = torch.tensor([0, *lengths[:-1]]).cumsum(0).repeat_interleave(torch.tensor(lengths))
    spans = torch.stack([first.maximum(stop - window), stop], 1).int()
    return spans[None, None], (stop > spans[:, :1]) & (stop <= spans[:, 1:])


def test_spans_stand_for_a_mask_and_keep_a_nan_in_its_sequence(body):
    (q, k, v), (spans, mask) = heads(), packed([7, 1, 67], window=66)
    spans[0, 0, 3], mask[3] = torch.tensor([9, 9]), False
    want = body(grouped, q, k, v, mask)
    k[:, :, 7], v[:, :, 7] = torch.nan, torch.nan
    got, others = body(grouped, q, k, v, spans), torch.arange(LENGTH) != 7
    assert torch.equal(got[:, :, others], want[:, :, others])


@pytest.mark.parametrize("window", [10**6, 600])
def test_decoding_a_long_context_has_the_bits_of_prefill(body, window):
    q, (k, v) = randn(1, 2, 40, 16) * 2, randn(2, 1, 1, 1100, 16)
    spans, mask = (each[..., -40:, :] for each in packed([37, 1063], window))
    want = body(grouped, q, k, v, spans)
    assert_no_worse(want, grouped, q, k, v, mask)
    for row in (0, 39):
        keys, one = slice(*spans[0, 0, row].tolist()), slice(row, row + 1)
        alone = body(grouped, q[:, :, one], k[:, :, keys], v[:, :, keys])
        assert torch.equal(alone, want[:, :, one])
        assert torch.equal(body(grouped, q[:, :, one], k, v, mask[one]), alone)


@pytest.mark.parametrize("form", ["causal", "none", "spans", "bools", "bias"])
@pytest.mark.parametrize("dtype", [BF16, slow(FP32)])
def test_the_backward_pass_reads_our_statistics(body, form, dtype):
    (spans, seen), operands = packed([7, 1, 67], window=40), heads(dtype, width=40)
    spans[0, 0, 3], seen[3] = 0, False
    bias = randn(1, 2, LENGTH, LENGTH, dtype=dtype).masked_fill(~seen, -torch.inf)
    given = {"spans": spans, "bools": seen, "bias": bias}.get(form)
    meant = {"spans": seen, "bias": bias.double()}.get(form, given)
    ours = [t.requires_grad_() for t in operands]
    exact = [t.detach().double().requires_grad_() for t in operands]
    grad, options = randn(1, 2, LENGTH, 40, dtype=dtype), {"is_causal": form == "causal"}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = body(grouped, *ours, given, **options)
    assert not [event.name for event in profile.events() if "scaled_dot" in event.name]
    wanted = torch.autograd.grad(grouped(*exact, meant, **options), exact, grad.double())
    pairs = zip(torch.autograd.grad(got, ours, grad), wanted, strict=True)
    assert max(error(*pair) for pair in pairs) < (7e-3 if dtype == BF16 else 2e-6)


def written_out(q, k, v, bias):
    return (q @ k.mT / 5 + bias).softmax(-1) @ v


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
@pytest.mark.parametrize("hidden", [False, -torch.inf, "lowest", -1e9])
def test_a_masked_key_may_hold_anything(body, hidden, spoiler):
    q, k, v = (t[:, :1, :20] for t in heads())
    mask = band()[:20, :20].clone()
    mask[:, [3, 17]] = False
    if hidden is not False:
        value = torch.finfo(BF16).min if hidden == "lowest" else hidden
        mask = torch.zeros(mask.shape, dtype=BF16).masked_fill(~mask, value)
    spoiled = [t.index_fill(2, torch.tensor([3, 17]), spoiler) for t in (k, v)]
    for function in (attend,) if hidden is False else (attend, written_out):
        assert torch.equal(body(function, q, *spoiled, mask), body(function, q, k, v, mask))


def test_a_nan_reaches_only_the_queries_that_see_it(body):
    q, k, v = (t[:, :1, :20].clone() for t in heads())
    bias = as_bias(band()[:20, :20], BF16)
    forms = [
        lambda *own: attend(*own, is_causal=True),
        lambda *own: written_out(*own, bias.to(own[0].device)),
    ]
    wanted = [body(form, q, k, v) for form in forms]
    v[0, 0, 12, 5] = torch.nan
    for form, want in zip(forms, wanted, strict=True):
        got = body(form, q, k, v)
        assert torch.equal(got[:, :, :12], want[:, :, :12])
        assert got[:, :, 12:, 5].isnan().all()


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("function", [attend, written_out])
def test_a_cpu_takes_the_keys_in_any_order_as_a_ring_buffer_has_them(kernel, function):
    q, k, v = randn(3, 8, 4, 200, 64)
    bias = torch.zeros(200, 200, dtype=BF16)
    want = body_mode.under(kernel, function, (q, k, v, bias), {})
    turned = (q, k.roll(37, 2), v.roll(37, 2), bias)
    assert torch.equal(body_mode.under(kernel, function, turned, {}), want)


def two_softmaxes(q, k, v, seen):
    first, second = (
        torch.bmm(q * by, k.mT).masked_fill(~seen, -1e30).softmax(-1) for by in (0.2, -0.1)
    )
    return torch.bmm(first, v) - torch.bmm(second, v) + torch.bmm(first - second / 2, v)


def one_softmax_twice(q, k, v, seen):
    shares = (q @ k.mT / 5).masked_fill(~seen, -1e30).softmax(-1)
    shares.detach().amax()
    return torch.cat([shares @ half for half in v.chunk(2, -1)], -1)


THREE_AXES = [
    two_softmaxes,
    one_softmax_twice,
    lambda q, k, v, seen: (q @ k.mT).relu().square().masked_fill(~seen, 0) @ v,
    lambda q, k, v, seen: torch.einsum("bqk,bkd->bqd", (q @ k.mT).sigmoid() * seen, v),
]


@pytest.mark.parametrize("function", THREE_AXES)
def test_left_padding_in_other_attention_that_is_written_out(function):
    q, k, v = (t[:, 0] for t in heads(FP32))
    wider = [F.pad(t, (0, 0, 7, 0), value=1.0) for t in (q, k, v)]
    got = body_mode.under("auto", function, (*wider, F.pad(band(), (7, 0, 7, 0))), {})
    assert torch.equal(got[:, 7:], body_mode.under("auto", function, (q, k, v, band()), {}))


class Negated(torch.Tensor):
    """A mask whose memory is not what it stands for."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is attend:
                args = (*args[:3], ~args[3].as_subclass(torch.Tensor), *args[4:])
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("grad", [False, True])
def test_masks_that_are_subclasses(grad):
    q, k, v = (t[:, :1].requires_grad_(grad) for t in heads())
    masks = [
        (causal_lower_right(9, LENGTH), band()[-9:]),
        (causal_upper_left(9, LENGTH), band()[:9]),
        ((~band()[20:29]).as_subclass(Negated), band()[20:29]),
    ]
    for given, meant in masks:
        got, want = (
            body_mode.under("auto", attend, (q[:, :, :9], k, v, m), {}) for m in (given, meant)
        )
        assert torch.equal(got, want)
