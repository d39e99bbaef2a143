"""The kernels that serve an engine's cache in place give the bits of a trainer's."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from fxprecision.binding.runtime.positions import spans_at
from fxprecision.kernels.body import choice
from fxprecision.kernels.body.pages import Pages, scattered
from fxprecision.kernels.body.recurrence import PADDING, START, TOKEN, Rule
from fxprecision.ops import scan
from tests.body.test_scan import FORMS, operands
from tests.support.helpers import BF16, FP32, randn, slow


@pytest.mark.parametrize(
    ("page", "window", "lengths", "dtype"),
    [
        (16, 0, (530, 3, 40), BF16),
        (1, 21, (75, 9, 50), BF16),
        slow(48, 520, (600, 530, 2), BF16),
        slow(128, 0, (200, 70, 5), FP32),
    ],
)
def test_attention_on_pages_is_attention_on_a_row(body, page, window, lengths, dtype):
    kernels, shapes = choice.kernels_for(body.kernel, torch.device(body.device)), [(2, 24), (2, 40)]
    keys, values, table = scattered(randn(1, dtype=dtype).to(body.device), shapes, lengths, page)
    rows, want = [], []
    for row, n in enumerate(lengths):
        q, k, v = (randn(n, *shape, dtype=dtype).to(body.device) for shape in ((6, 24), *shapes))
        at = torch.arange(n, device=body.device)
        spans, slots = (
            spans_at(at, "sliding_attention", window),
            table[row, at // page] * page + at % page,
        )
        rows.append((q, k, v, spans, slots))
        last = [x[None].transpose(1, 2) for x in (q[-45:], k, v)]
        found = body(
            F.scaled_dot_product_attention, *last, spans[None, None, -45:], enable_gqa=True
        )
        want.append(found[0].transpose(0, 1))
        Pages(keys, values, table, slots[:-45], None, n, False).store(k[:-45], v[:-45])
    for step in (slice(-45, -1), slice(-1, None)):
        # As in a CUDA graph, a request without tokens and a token of padding come last.
        parts = [[x[step] for x in row] for row in rows]
        starts = [0, *itertools.accumulate(len(part[0]) for part in parts)]
        q, k, v, spans, slots = (
            torch.cat([*each, each[0][:1]]) for each in zip(*parts, strict=True)
        )
        slots[-1], k[-1], out = -1, torch.nan, q.new_empty(len(q), 6, 40)
        own = table[[0, 1, 2, 0]], slots, table.new_tensor([*starts, starts[-1]]), 2000
        kernels.paged_attention(
            q, k, v, spans, window, Pages(keys, values, *own, not step.stop), 24**-0.5, out
        )
        assert torch.equal(out[:-1].cpu(), torch.cat([each[step] for each in want]))


@pytest.mark.parametrize("form", FORMS)
def test_a_scan_in_a_pool_of_states_is_a_scan_of_the_whole_row(body, form):
    given, delta = [x.to(body.device) for x in operands(form, 3, 72, BF16)], FORMS[form][-1]
    want, state = torch.ops.fxprecision.scan(*given, None, None, delta, delta, FP32, body.kernel)
    room = state.new_full((5, state[0].numel() + 12), torch.nan)  # an engine pads its blocks
    pool, slots = (
        room[:, 4:-8].unflatten(1, state.shape[1:]),
        torch.tensor([3, 1, 0]).to(room.device),
    )
    for sizes in ([3, 1, 68], [66, 5, 1]):
        for part in torch.arange(72).split(sizes):
            marks = torch.where(part == 0, START, TOKEN).to(torch.int8).repeat(3, 1)
            marks[2] = PADDING
            own = [x[:, part] for x in given], pool, slots.int(), marks.to(room.device)
            got = scan.in_place(*own, Rule(delta, delta, FP32), body.kernel)
            assert torch.equal(got[:2], want[:2, part])
    assert room[[2, 4]].isnan().all() and room[:, :4].isnan().all() and room[:, -8:].isnan().all()


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_zeros_after_an_adapters_rank_change_no_bit(body, dtype):
    for rows, (rank, most) in itertools.product(
        (1, 5, 40), ((3, 16), (8, 64), (40, 128), (64, 512))
    ):
        x, up = randn(rows, rank, dtype=dtype), randn(40, rank, dtype=dtype)
        padded = [F.pad(each, (0, most - rank)) for each in (x, up)]
        assert torch.equal(body(F.linear, *padded), body(F.linear, x, up))
