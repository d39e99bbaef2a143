"""Any matmul of two tensors, read as `linear` between views of them.

Dynamo traces this module when it compiles a bound model, so it keeps to plain Python.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fxprecision._torch.dispatcher import statically_known_true
from fxprecision.aliases import Args, Kwargs
from fxprecision.semantics.calls import GEMMS, Call, TensorOf, argument, operands

Views = list[tuple[str, Args]]  # methods of a tensor, each with its arguments
_FACTORS = {"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2"), "addmv": ("mat", "vec")}
_LETTERS = "ABCDEFGHIJKLMNOP"


class Gemm(NamedTuple):
    """`x @ weight.T + bias`, or `x @ weight + bias` if `transposed`."""

    x: Any
    weight: Any
    bias: Any
    transposed: bool


class Matmul(NamedTuple):
    """`einsum` of two operands, with a letter for every axis, plus `addend`."""

    operands: tuple[Any, Any]
    labels: tuple[str, str]
    result: str
    addend: Any = None
    bias: Any = None  # one value for each of the weight's columns, wherever the result has those


class CanonicalForm(NamedTuple):
    """The matmul is `linear(views of x, views of the weight)` under the result's views."""

    x: Views
    weight: Views
    result: Views


def _is_plain(call: Call) -> bool:
    scaled = call.kwargs.get("beta", 1) != 1 or call.kwargs.get("alpha", 1) != 1
    written = call.in_place or call.kwargs.get("out") is not None
    return call.name in GEMMS and not scaled and not written


def gemm(call: Call, tensor_of: TensorOf) -> Gemm | None:
    """Return the parts of a matmul that is `linear` as it stands, if its right is a weight."""
    found = matmul(call, tensor_of)
    if found is None:
        return None
    (left, right), bias = found.labels, tensor_of(found.addend)
    k, n = left[-1:], found.result[-1:]
    if left[:-1] != found.result[:-1] or k in found.result or right not in (n + k, k + n):
        return None
    matrix: Any = tensor_of(found.operands[1])
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != matrix.shape[right.index(n)]):
        return None
    return Gemm(found.operands[0], found.operands[1], found.addend, right == k + n)


def matmul(call: Call, tensor_of: TensorOf) -> Matmul | None:
    if not _is_plain(call):
        return None
    name, addend = call.name, None
    if name in ("conv1d", "conv2d"):
        return _pointwise_convolution(call, tensor_of)
    if name == "einsum":
        pair = operands(call)[1:]
    elif name in _FACTORS:
        pair = [argument(call, 1, _FACTORS[name][0]), argument(call, 2, _FACTORS[name][1])]
        addend = argument(call, 0, "input")
    else:
        words = {"linear": "weight", "mm": "mat2", "bmm": "mat2", "mv": "vec", "tensordot": "b"}
        first = argument(call, 0, "a" if name == "tensordot" else "input")
        pair = [first, argument(call, 1, words.get(name, "other"))]
        addend = argument(call, 2, "bias") if name == "linear" else None
    tensors = [t for t in [tensor_of(value) for value in pair] if t is not None]
    if len(pair) != 2 or len(tensors) != 2 or tensors[0].dim() == 0 or tensors[1].dim() == 0:
        return None
    labels = _labels(call, tensors[0].dim(), tensors[1].dim())
    return None if labels is None else Matmul((pair[0], pair[1]), labels[:2], labels[2], addend)


def _pointwise_convolution(call: Call, tensor_of: TensorOf) -> Matmul | None:
    """Read a convolution whose kernel has one element, and which visits every place once."""
    pair = (argument(call, 0, "input"), argument(call, 1, "weight"))
    x, weight = tensor_of(pair[0]), tensor_of(pair[1])
    if x is None or weight is None or argument(call, 6, "groups", 1) != 1:
        return None
    for position, word, plain in ((3, "stride", (1,)), (4, "padding", (0, "valid", "same"))):
        value = argument(call, position, word, plain[0])
        if any([v not in plain for v in (value if isinstance(value, (tuple, list)) else [value])]):  # noqa: C419
            return None
    if not all([statically_known_true(size == 1) for size in weight.shape[2:]]):  # noqa: C419
        return None
    batch, places = "x" * (x.dim() == weight.dim()), _LETTERS[: weight.dim() - 2]
    labels = (f"{batch}z{places}", f"yz{places}")
    return Matmul(pair, labels, f"{batch}y{places}", None, argument(call, 2, "bias"))


def _labels(call: Call, left: int, right: int) -> tuple[str, str, str] | None:
    """Return the letters of the two operands and of the result."""
    a, b = _LETTERS[: left - 1], _LETTERS.lower()[: right - 1]
    if call.name in ("linear", "inner"):
        return a + "z", b + "z", a + b
    if call.name in ("matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "addmv"):
        batch = _LETTERS[: max(left, right, 2) - 2]
        m, n = "x" * (left > 1), "y" * (right > 1)
        lead = [batch[len(batch) - max(rank - 2, 0) :] for rank in (left, right)]
        return lead[0] + m + "z", lead[1] + "z" + n, batch + m + n
    if call.name == "tensordot":
        dims = call.args[2:4] if len(call.args) == 4 else argument(call, 2, "dims", 2)
        if isinstance(dims, int):
            dims = (list(range(left - dims, left)), list(range(dims)))
        if not isinstance(dims, (tuple, list)) or not isinstance(dims[0], (tuple, list)):
            return None
        ours, theirs = list(_LETTERS[:left]), list(_LETTERS.lower()[:right])
        for i, j in zip(dims[0], dims[1], strict=True):
            theirs[j] = ours[i]
        free = [c for c in ours if c not in theirs] + [c for c in theirs if c not in ours]
        return "".join(ours), "".join(theirs), "".join(free)
    if call.name == "einsum" and isinstance(call.args[0], str):
        return _einsum_labels(call.args[0].replace(" ", ""), left, right)
    return None


def _einsum_labels(equation: str, left: int, right: int) -> tuple[str, str, str] | None:
    inputs, arrow, result = equation.partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        return None
    hidden = [
        rank - len(term) + 3 if "..." in term else 0
        for term, rank in zip(terms, (left, right), strict=True)
    ]
    spare = "0123456789"[: max(hidden)]
    if not arrow:
        once = sorted([c for c in inputs if c.isalpha() and inputs.count(c) == 1])
        result = "..." + "".join(once)
    filled = [
        term.replace("...", spare[len(spare) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    return filled[0], filled[1], result.replace("...", spare)


def _ordered(labels: list[str], wanted: list[str]) -> Views:
    return [] if labels == wanted else [("permute", tuple([labels.index(c) for c in wanted]))]


def canonical_form(found: Matmul, side: int, x: Tensor, weight: Tensor) -> CanonicalForm | None:
    """Take operand `side` as the weight. None where it holds a matrix for each of a batch."""
    ours = list(found.labels[side])
    theirs = list(found.labels[1 - side])
    result = list(found.result)
    if len(set(ours)) != len(ours) or len(set(theirs)) != len(theirs):
        return None
    w_views: Views = []
    for axis in reversed(range(len(ours))):
        if ours[axis] in theirs and ours[axis] in result:
            size = weight.shape[axis]
            spread = statically_known_true(weight.stride(axis) == 0)
            spread = spread and statically_known_true(size == x.shape[theirs.index(ours[axis])])
            if not (spread or statically_known_true(size == 1)):
                return None
            w_views.append(("select", (axis, 0)))
    kept = [c for c in ours if not (c in theirs and c in result)]
    summed, columns = [c for c in kept if c in theirs], [c for c in kept if c not in theirs]
    rows = [c for c in theirs if c not in summed]
    if not summed or not columns or sorted(rows + columns) != sorted(result):
        return None
    if any(weight.shape[ours.index(c)] != x.shape[theirs.index(c)] for c in summed):
        return None
    x_views, out_views = _ordered(theirs, rows + summed), _ordered(rows + columns, result)
    w_views += _ordered(kept, columns + summed)
    if len(summed) > 1:
        x_views.append(("flatten", (len(rows),)))
        w_views.append(("flatten", (len(columns),)))
    if len(columns) > 1:
        w_views.append(("flatten", (0, len(columns) - 1)))
        sizes = tuple([weight.shape[ours.index(c)] for c in columns])
        out_views.insert(0, ("unflatten", (-1, sizes)))
    if out_views and out_views[-1][0] == "permute":  # the model may take a `view` of it
        out_views.append(("contiguous", ()))
    return CanonicalForm(x_views, w_views, out_views)


def viewed(tensor: Tensor, views: Views) -> Tensor:
    for method, arguments in views:
        tensor = getattr(tensor, method)(*arguments)
    return tensor


def cross_entropy_parts(call: Call) -> tuple[Gemm, Any, Kwargs]:
    """Return the GEMM of `F.linear_cross_entropy`, its labels, and `cross_entropy`'s options."""
    x, weight = argument(call, 0, "input"), argument(call, 1, "linear_weight")
    names = ("weight", "reduction", "ignore_index", "label_smoothing")
    options = {k: v for k, v in call.kwargs.items() if k in names and v is not None}
    parts = Gemm(x, weight, call.kwargs.get("linear_bias"), False)
    return parts, argument(call, 2, "target"), options
