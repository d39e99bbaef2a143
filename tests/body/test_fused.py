"""Inductor fuses the body's steps, and every bit stays that of eager code."""

import json

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from fxprecision.body import torch_calls
from fxprecision.compiler import fusion
from fxprecision.errors import KernelWarning
from tests.body.test_binding import Layer, body, stack
from tests.support.helpers import BF16, FP32, compiled, error, python, randn, slow

FP16 = torch.float16


def in_place(x, y):
    x = x * 3
    x += y
    x *= 0.1
    return F.silu(x, inplace=True).div_(7)


def made_without_arithmetic(x, y):
    """Each of these rounds in eager code, though it only stores a value."""
    written = y.clone()
    written[:, 1:], written[:, 0] = x[:, 1:].float() * 1.1, 0.1
    return [
        written,
        y.clone().copy_(x.float() * 1.1),
        F.pad(x, (1, -1), value=0.1),
        x.new_full(x.shape, 0.1),
        torch.arange(300, 377, dtype=x.dtype).expand_as(x),
    ]


FUSED = {
    "constants": lambda x, y: (1 - (x * 0.22 + y) / 4) * y - 2,
    "constants that 16 bits lack": lambda x, y: (x + 0.1) / 3 - 1e-3,
    "quotients": lambda x, y: x / y / torch.full_like(x, 3.0),
    "casts": lambda x, y: (x.float() * 1.7).to(BF16).float() * y + x.half(),
    "positions": lambda x, y: torch.arange(len(x))[:, None].to(x.dtype) * 0.1 * 300 + x * (y > 0),
    "filled in": lambda x, y: x.masked_fill(y > 0, 0.1).clamp(max=0.3).float() * 3,
    "filled in by where": lambda x, y: torch.where(y > 0, x, 0.1) * torch.full_like(x, 0.7) * 3,
    "stored": lambda x, y: torch.cat([t.float() * 3 for t in made_without_arithmetic(x, y)]),
    "in place": in_place,
    "activations": lambda x, y: F.gelu(x.T, approximate="tanh").T * F.softplus(y[:, :1]).tanh(),
    "sums": lambda x, y: (x * y).sum(0) + x.mean(-1, keepdim=True) + y.sum(dtype=FP32)[None],
    "a sum of experts": lambda x, y: (x.view(-1, 7, 11) * y[:, :7, None]).sum(1),
    "softmax": lambda x, y: x.softmax(-1, dtype=FP32) + (y * 30).softmax(0),
    "layer norm": lambda x, y: F.layer_norm(x, [77], y[0], y[-1]) + F.layer_norm(y, [77]),
    "RMS norm": lambda x, y: F.rms_norm(x, [77], y[0], 1e-6),
    "top-k": lambda x, y: torch.cat([*x.topk(5), y.topk(10, largest=False).indices], 1),
}


def everything(self, x, y):
    return [function(x, y) for function in FUSED.values()]


def awkward(rows, dtype):
    """Rows that are huge, subnormal, all zeros, or hold infinities and NaN, among plain ones."""
    x = torch.randn(rows, 77) * torch.logspace(-3, 3, rows)[:, None]
    x[1], x[2], x[3], x[4] = x[1] * 1e35, x[2] * 1e-37, 0, -torch.inf
    x[5, 3], x[6, 76], x[7, :2] = torch.nan, torch.inf, torch.tensor([torch.inf, -torch.inf])
    return x.to(dtype)


class Both(torch.nn.Module):
    forward = everything


@pytest.fixture
def trusted(monkeypatch):
    monkeypatch.setattr(fusion, "_passes", lambda *_: True)


def assert_same(got, want):
    pairs = zip(FUSED, got, want, strict=True)
    same = lambda a, b: a.dtype == b.dtype and bool(((a == b) | (a.isnan() & b.isnan())).all())  # noqa: E731
    assert [name for name, a, b in pairs if not same(a, b)] == []


@torch.no_grad()
def check_everything(dtype):
    model, plain = Both(), (randn(9, 77, dtype=dtype), randn(9, 77, dtype=dtype))
    fxprecision.apply(model, plain, policy=body())
    function = compiled(model, dynamic=None)
    torch._dynamo.mark_dynamic(plain[0], 0), torch._dynamo.mark_dynamic(plain[1], 0)
    many = randn(2, 300, 77, dtype=dtype)
    for x, y in (plain, (awkward(40, dtype), many[1, :40].clone()), [t.clone() for t in many]):
        assert_same(function(x, y), model(x, y))


@pytest.mark.filterwarnings("error::fxprecision.KernelWarning")
@pytest.mark.parametrize("dtype", [BF16, slow(FP16), slow(FP32)])
def test_inductors_code_has_the_bits_of_eager_code(dtype):
    check_everything(dtype)


@pytest.mark.parametrize("dtype", [slow(BF16), FP16, FP32])
def test_the_steps_themselves_have_those_bits(dtype, aten_graphs, trusted):
    check_everything(dtype)
    opaque = [n.args[0] for n in aten_graphs[0].nodes if "fxprecision" in str(n.target)]
    names = {json.loads(call)[0].split(".")[1] for call in opaque}
    assert names <= ({"silu", "gelu", "softplus", "tanh"} if dtype == FP32 else set())


@pytest.mark.parametrize("name", ["sums", "softmax", "layer norm"])
def test_triton_takes_the_same_steps_as_a_cpu(name, triton_device):
    from tests.body.conftest import Body

    x, y = awkward(9, FP32)[[0, 1, 3, 8]], randn(4, 77, dtype=FP32)
    got, want = Body("triton", triton_device), Body("auto", "cpu")
    assert torch.equal(got(FUSED[name], x, y).nan_to_num(), want(FUSED[name], x, y).nan_to_num())


def targets_under(monkeypatch, **options):
    model, x, seen = stack(Layer(lambda self, x: F.silu(x * 1.1))), randn(3, 300), []

    def note(module, inputs, settings):
        seen.extend(node.target for node in module.graph.nodes)
        return module.forward

    monkeypatch.setattr("fxprecision._torch.compilation.compile_with_inductor", note)
    fxprecision.apply(model, (x,), policy=body())
    assert torch.equal(compiled(model, **options)(x), model(x))
    return {torch_calls.call, torch_calls.fused_call} & set(seen)


def test_a_device_that_fails_the_trial_keeps_the_opaque_form(monkeypatch):
    monkeypatch.setattr(fusion, "_passes", fusion._passes.__wrapped__)
    monkeypatch.setattr("fxprecision.body.fusable._exp", torch.exp)
    with pytest.warns(KernelWarning, match="fused body on cpu .* not eager code's"):
        assert targets_under(monkeypatch) == {torch_calls.call}


@pytest.mark.parametrize("keeps", [True, False])
def test_a_users_own_option_stands(keeps, monkeypatch, trusted):
    wanted = torch_calls.fused_call if keeps else torch_calls.call
    assert targets_under(monkeypatch, emulate_precision_casts=keeps) == {wanted}


class Head(torch.nn.Module):
    def __init__(self, end):
        super().__init__()
        self.lm_head, self.end = torch.nn.Linear(128, 1001, bias=False, dtype=BF16), end

    def forward(self, x, labels):
        return self.end(torch.tanh(self.lm_head(x * 1.1).float() / 6) * 6, labels)


def picked(logits, labels):
    return logits.gather(-1, labels.clamp(min=0)[:, None])


@pytest.mark.parametrize("bound", [True, False])
@pytest.mark.parametrize(
    ("end", "fuses"),
    [
        (F.cross_entropy, True),
        (lambda z, labels: picked(z.log_softmax(-1), labels), True),
        (lambda z, labels: picked(z, labels) - z.logsumexp(-1, True), False),
        (lambda z, labels: picked(z - z.logsumexp(-1, True), labels), False),
    ],
)
def test_a_loss_fuses_into_the_head_where_it_keeps_its_bits(
    end, fuses, bound, aten_graphs, trusted
):
    model, x, labels = Head(end), randn(70, 128), torch.randint(1001, (70,))
    labels[::3] = -100

    def results(function):
        value = function(x, labels)
        return value, torch.autograd.grad(value.sum(), model.lm_head.weight)[0]

    handle = fxprecision.apply(model, (x, labels), policy="bitwise")
    want = results(model)
    if not bound:
        handle.remove()
    got = results(compiled(model, policy="bitwise"))
    assert torch.equal(got[0], want[0])
    assert error(got[1], want[1]) < 1e-2
    assert ("token_stats" in str(aten_graphs[0])) == fuses


def test_generate_fuses_its_decoding_with_a_static_cache(aten_graphs, trusted):
    transformers = pytest.importorskip("transformers")
    from tests.body.test_positions import bound

    model, config = bound("full", num_hidden_layers=1), transformers.CompileConfig()
    config._compile_all_devices = True  # or only a GPU compiles
    out = model.generate(
        torch.randint(3, 290, (2, 9)), min_new_tokens=3, max_new_tokens=3, output_logits=True,
        return_dict_in_generate=True, cache_implementation="static", compile_config=config,
    )  # fmt: skip
    assert torch.equal(model(out.sequences[:, :-1]).logits[:, -3:], torch.stack(out.logits, 1))
    assert "aten.amin" in str(aten_graphs[0])
    assert config.backend == "inductor"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3", "gpt_neox", "granitemoe", "glm4_moe"])
def test_a_layer_makes_hardly_more_calls_than_under_stock_inductor(architecture):
    assert architecture in python("-m", "benchmarks.launches", architecture).stdout


@pytest.mark.slow
def test_inductors_triton_builds_and_is_exact():
    assert len(json.loads(python("-m", "benchmarks.fused_triton").stdout)) > 5
