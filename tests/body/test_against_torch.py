"""Whatever torch does with a call's dtypes, shapes and layouts, the op table does too."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note, settings
from hypothesis import strategies as st

from fxprecision.binding import body_mode
from fxprecision.body import custom_op, table
from tests.support.helpers import BF16, FP16, FP32

FLOATS = st.sampled_from([BF16, BF16, FP32, FP32, FP16])
ANY_DTYPE = st.sampled_from([BF16, BF16, FP32, FP32, FP16, torch.float64, torch.int64])
SHAPES = st.lists(st.sampled_from([1, 2, 3, 5]), min_size=0, max_size=4)


def tensor(draw, shape, dtype):
    """Values from 0.1 to 0.9, or small integers, in any order of axes and perhaps with gaps."""
    order, step = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 2]))
    values = torch.rand(*(shape[axis] for axis in order), step) * 0.8 + 0.1
    values = (values if dtype.is_floating_point else values * 3 + 1).to(dtype)[..., 0]
    return values.permute([order.index(axis) for axis in range(len(shape))])


def narrower(draw, shape):
    """A shape that broadcasts to `shape`."""
    return [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, len(shape))) :]]


def pointwise(*functions, count):
    def case(draw):
        shape = draw(SHAPES)
        shapes = draw(st.permutations([shape, *(narrower(draw, shape) for _ in range(count - 1))]))
        return draw(st.sampled_from(functions)), [tensor(draw, s, draw(ANY_DTYPE)) for s in shapes]

    return case


def in_place(draw):
    shape = draw(SHAPES)
    functions = [torch.Tensor.addcmul_, torch.Tensor.lerp_, lambda a, b, _: a.pow_(b)]
    functions.append(lambda a, b, _: a.add_(b, alpha=2))
    shapes = (shape, narrower(draw, shape), narrower(draw, shape))
    return draw(st.sampled_from(functions)), [tensor(draw, s, draw(ANY_DTYPE)) for s in shapes]


def reduction(draw):
    x = tensor(draw, draw(SHAPES), draw(ANY_DTYPE))
    function = draw(st.sampled_from(REDUCTIONS))
    options = {"dim": draw(st.integers(-max(1, x.dim()), max(0, x.dim() - 1)))}
    options |= draw(st.sampled_from([{}, {}, {"keepdim": True}, {"dtype": draw(FLOATS)}]))
    return lambda x, **out: function(x, **options, **out), [x]


def matmul(draw):
    m, k, n = (draw(st.sampled_from([1, 3, 20])) for _ in range(3))
    batch, dtype = draw(SHAPES)[:2], draw(FLOATS)
    function, *shapes = draw(
        st.sampled_from(
            [
                (torch.matmul, [*batch, m, k], [*narrower(draw, batch), k, n]),
                (torch.matmul, [k], [*batch, k, n]),
                (torch.mm, [m, k], [k, n]),
                (torch.addmm, narrower(draw, [m, n]), [m, k], [k, n]),
                (torch.addmm, [2, m, n], [m, k], [k, n]),
                (torch.baddbmm, narrower(draw, [2, m, n]), [2, m, k], [2, k, n]),
                (torch.addmv, narrower(draw, [m]), [m, k], [k]),
                (lambda *own: F.linear(*own), [*batch, k], [n, k], narrower(draw, [n])),
            ]
        )
    )
    others = [] if function is torch.addmv else [FP32]  # torch's releases differ on mixing those
    dtypes = [draw(st.sampled_from([dtype] * 9 + others)) for _ in shapes]
    return function, [tensor(draw, *pair) for pair in zip(shapes, dtypes, strict=True)]


def convolution(draw):
    rank, groups, dtype = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 4])), draw(FLOATS)
    options = {name: draw(st.integers(1, 2)) for name in ("stride", "padding", "dilation")}
    formats = [torch.contiguous_format, *[torch.channels_last] * (rank == 2)]
    shapes = ([2, 4, *[5] * rank], [4, 4 // groups, *[draw(st.integers(1, 2))] * rank])
    x, weight = (
        torch.rand(s).to(dtype, memory_format=draw(st.sampled_from(formats))) for s in shapes
    )
    function = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    return lambda *own: function(*own, groups=groups, **options), [
        x,
        weight,
        weight[:, 0].sum(-1).flatten(0)[:4],
    ]


def norm(draw):
    shape, dtype = [*draw(SHAPES)[:2], 3, 8], draw(FLOATS)
    kept, function = (
        shape[-draw(st.integers(1, 2)) :],
        draw(st.sampled_from([F.layer_norm, F.rms_norm])),
    )
    weight = tensor(draw, kept, draw(st.sampled_from([dtype, dtype, FP32, BF16])))
    return lambda x, w: function(x, kept, w, eps=1e-3), [tensor(draw, shape, dtype), weight]


def attention(draw):
    batch, dtype = draw(SHAPES)[:3], draw(FLOATS)
    operands = [tensor(draw, [*batch, 3, 8], dtype)]
    operands += [tensor(draw, [*narrower(draw, batch), 5, 8], dtype) for _ in range(2)]
    mask = tensor(draw, narrower(draw, [*batch, 3, 5]), draw(st.sampled_from([dtype, FP32])))
    masks = [[], [mask], [mask > 0.3]] if mask.dim() > 1 else [[]]
    return lambda *own: F.scaled_dot_product_attention(*own), operands + draw(
        st.sampled_from(masks)
    )


def by_index(draw):
    into, terms = (
        tensor(draw, [rows, 3], draw(st.sampled_from([BF16] * 4 + [FP32]))) for rows in (4, 6)
    )
    index = torch.arange(6) % 4
    spread = index[:, None].expand(6, 3)
    functions = [
        lambda a, b, **out: torch.index_add(a, 0, index, b, **out),
        lambda a, b, **out: torch.scatter_add(a, 0, spread, b, **out),
        lambda a, b: a.scatter_reduce(0, spread, b, "mean"),
        lambda a, b: a.index_put((index,), b, True),
    ]
    return draw(st.sampled_from(functions)), [into, terms]


REDUCTIONS = [
    torch.sum, torch.mean, torch.cumsum, torch.logsumexp, torch.var, torch.std, torch.softmax,
    torch.log_softmax, torch.linalg.vector_norm, torch.sort,
    lambda x, **options: torch.topk(x, 1, **options),
]  # fmt: skip
OF_ONE = [torch.sigmoid, torch.rsqrt, torch.exp2, F.silu, F.gelu, F.softplus, torch.logit]
OTHERS = [in_place, reduction, matmul, convolution, norm, attention, by_index]
CASES = {
    "of one": pointwise(*OF_ONE, count=1),
    "of two": pointwise(
        torch.pow, torch.atan2, torch.hypot, torch.xlogy, torch.logaddexp,
        lambda a, b, **out: torch.sub(a, b, alpha=2, **out), lambda a, _: 1.5**a, count=2,
    ),
    "of three": pointwise(torch.addcmul, torch.addcdiv, torch.lerp, count=3),
    **{case.__name__: case for case in OTHERS},
}  # fmt: skip


def outcome(run, function, operands, out):
    """Return the call's first result, or None if it raises."""
    operands = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t) for t in operands]
    try:
        result = run(function, operands, {} if out is None else {"out": torch.empty(0, dtype=out)})
    except (RuntimeError, TypeError, IndexError):
        return None
    return result if isinstance(result, torch.Tensor) else result[0]


def layout(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=100, report_multiple_bugs=False)
@given(data=st.data())
def test_a_call_gives_what_torch_gives(name, data):
    torch.manual_seed(0)
    function, operands = CASES[name](data.draw)
    out = data.draw(st.sampled_from([None, None, None, BF16, FP32, torch.int64]))
    with torch.set_grad_enabled(data.draw(st.booleans())):  # each takes another way to the kernels
        want = outcome(lambda f, args, named: f(*args, **named), function, operands, out)
        got = outcome(lambda *call: body_mode.under("auto", *call), function, operands, out)
    note(f"{function}, {[(t.shape, t.stride(), t.dtype) for t in operands]}, out={out}")
    assert (got is None) == (want is None)
    if want is not None:
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert name == "attention" or layout(got) == layout(want)
        coarse = {BF16, FP16} & {
            want.dtype,
            *(t.dtype for t in operands if t.dim() or not want.dim()),
        }
        widened = name == "of three" and out is None
        tolerance = 4e-2 if want.dtype in coarse or (coarse and not widened) else 1e-5
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=25)
@given(data=st.data())
def test_a_compiler_is_told_the_true_form_of_each_result(name, data):
    function, operands = CASES[name](data.draw)
    seen = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **(kwargs or {}))
            if op is torch.ops.fxprecision.body.default:
                seen.append((args, [(t.shape, t.dtype, layout(t)) for t in results]))
            return results

    with Spy():
        outcome(lambda *call: body_mode.under("auto", *call), function, operands, None)
    for (text, tensors, sizes), results in seen:
        with torch._subclasses.FakeTensorMode() as mode:
            fakes = torch.ops.fxprecision.body(text, [*map(mode.from_tensor, tensors)], sizes)
        assert [(t.shape, t.dtype, layout(t)) for t in fakes] == results, table.info_of(
            custom_op.decode(text, tensors, sizes)[0]
        ).name
