"""The body under `apply`: its rules, its reach, and what it says of work that it cannot fix."""

import contextlib
import copy
import io
import json
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxprecision
from fxprecision._torch import dispatcher
from fxprecision.errors import CoverageError, KernelWarning, PolicyError, PrecisionWarning
from fxprecision.kernels import dispatch
from fxprecision.kernels.body import choice
from fxprecision.kernels.cpu import build
from tests.support.helpers import FP32, TinyMoE, error, randn, tokens

pytestmark = pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")


def body(**fields):
    return {"rules": [{"role": "body", "batch_invariant": True, **fields}]}


class Layer(nn.Module):
    """In fp32, where torch's own kernels give a row other bits alone."""

    def __init__(self, work=lambda self, x: F.silu(self.proj(x))):
        super().__init__()
        self.proj, self.work = nn.Linear(300, 300), work

    def forward(self, x):
        return self.work(self, x)


def stack(*layers):
    return nn.ModuleDict({"model": nn.Sequential(*layers)}).model


def rows():
    return randn(40, 300, dtype=FP32)


def is_invariant(function, x):
    return torch.equal(function(x), torch.cat([function(row) for row in x.split(1)]))


def test_the_preset_and_its_rule():
    rules = [{"role": role, "batch_invariant": True} for role in ("body", "lm_head", "router")]
    policy = fxprecision.Policy.load("bitwise")
    assert (
        policy
        == fxprecision.Policy.load({"rules": rules})
        != fxprecision.Policy.load("reproducible")
    )
    assert fxprecision.Policy.load(json.loads(json.dumps(policy.to_dict()))) == policy
    with pytest.raises(PolicyError, match="keeps its dtypes, so its rule takes no 'output_dtype'"):
        fxprecision.Policy.load(body(output_dtype="float32"))
    with pytest.raises(PolicyError, match="float32 or float64, not in bfloat16"):
        fxprecision.Policy.load(body(compute_dtype="bf16"))


def test_it_holds_in_the_model_and_its_parts_and_nowhere_else():
    model, x = stack(Layer(), Layer()), rows()
    other, before = copy.deepcopy(model), model(x)
    assert not is_invariant(model, x)
    with fxprecision.apply(model, (x,), policy=body()) as handle:
        assert all(is_invariant(part, x) for part in (model, model[1], model[1].proj))
        assert error(model(x), before) < 1e-6
        assert torch.equal(other(x), before)
        model.append(Layer())  # what is added later runs within its parent
        assert is_invariant(model, x)
        del model[2]
    assert torch.equal(model(x), before)
    assert type(model[0].proj) is nn.Linear
    assert "Body: invariant ops, but not tried as a whole; 2 matmul on C++" in str(handle.report)
    assert json.loads(handle.report.to_json())["body"]["calls"] == {"matmul": 2}


def test_another_thread_and_an_exception_leave_no_trace():
    x, plain, seen = rows(), Layer(), []

    def work(self, x):
        thread = threading.Thread(target=lambda: seen.append(plain(x)))
        thread.start(), thread.join()
        return self.proj(x)

    model = Layer(work)
    fxprecision.apply(model, (x,), policy=body())
    model(x)
    with pytest.raises(RuntimeError, match="shapes"):
        model.proj(x[:, :7])
    assert torch.overrides._get_current_function_mode() is None
    assert torch.equal(seen[-1], plain(x))


def test_targets_and_ignore_cover_all_within_a_module():
    model, x = stack(Layer(), Layer(), Layer()), rows()
    want = model[1](x)
    for fields in ({"ignore": ["1"]}, {"targets": ["0", "2"]}):
        with fxprecision.apply(model, (x,), policy=body(**fields)):
            assert [is_invariant(layer, x) for layer in model] == [True, False, True]
            assert torch.equal(model[1](x), want)
            assert fxprecision.verify(model, (x,)).body.calls["matmul"] == 2
    with pytest.warns(PrecisionWarning, match=r"targets \['0.prj'\] match no module; .*'0.proj'"):
        fxprecision.apply(model, (x,), policy=body(targets=["0.prj"]))


def test_float64_is_the_reference_and_the_fallback(monkeypatch):
    model, x = Layer(lambda self, x: self.proj(x)), rows()
    want = copy.deepcopy(model).double()(x.double()).float()
    with fxprecision.apply(model, (x,), policy=body(compute_dtype="float64")) as handle:
        assert torch.equal(model(x), want)
    assert handle.report.body.kernel == "float64"
    monkeypatch.setattr(build, "TARGET", "-no-such-flag")
    monkeypatch.setattr(choice, "_chosen", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    fxprecision.apply(model, (x,), policy=body())
    with pytest.warns(KernelWarning, match="C\\+\\+ kernels cannot be used"):
        assert torch.equal(model(x), want)


def test_a_copy_and_a_pickle_keep_it():
    model, ids = TinyMoE().float(), tokens()
    fxprecision.apply(model, (ids,), policy="bitwise")
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin(ids), model(ids))
        assert is_invariant(twin, ids)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_is_recomputed_with_the_same_bits(reentrant):
    seen = []

    def work(self, x):
        def block(x):
            seen.append(F.linear(x, self.proj.weight))
            return seen[-1].sigmoid()

        return checkpoint(block, x, use_reentrant=reentrant)

    model, x = Layer(work), rows().requires_grad_()
    want = torch.autograd.grad(F.linear(x, model.proj.weight).sigmoid().sum(), x)[0]
    fxprecision.apply(model, (x,), policy=body())
    seen.clear()
    model(x).sum().backward()
    assert len(seen) == 2 and torch.equal(*seen)
    assert error(x.grad, want) < 1e-6


@pytest.mark.parametrize("with_weights", [False, True])
def test_torchs_own_attention_module(with_weights):
    def work(self, x):
        later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return self.attention(x, x, x, attn_mask=later, need_weights=with_weights)[0]

    model, x = Layer(work), randn(40, 2, 300, dtype=FP32)
    model.attention = nn.MultiheadAttention(300, 3)
    want = model(x)
    fxprecision.apply(model, (x,), policy=body())
    assert error(model(x), want) < 1e-6
    assert torch.equal(model(x[:17, :1]), model(x)[:17, :1])


@torch.library.custom_op("fxprecision_tests::fused_experts", mutates_args=())
def fused_experts(x: torch.Tensor) -> torch.Tensor:
    return x * 2


_INTEGERS = torch.ones(300, 32, dtype=torch.int8)
UNSAFE = {
    "aten::cumsum: it belongs to a recurrent layer": lambda x: x.cumsum(0),
    "aten::cumsum: it lets tokens compete": lambda x: x * ((x > 0).cumsum(0) < 4),
    "aten::topk: it lets tokens compete": lambda x: x.topk(2, dim=0).values,
    "aten::_int_mm: it is a quantised matmul": lambda x: torch._int_mm(x.to(torch.int8), _INTEGERS),
    "fused_experts: it is a fused kernel": fused_experts,
    "aten::native_batch_norm: it is not among": lambda x: F.batch_norm(
        x, None, None, training=True
    ),
    "it draws random numbers": lambda x: F.dropout(x, 0.5),
    "aten::_fft_r2c: it is not among the ops": lambda x: torch.fft.rfft(x).real,
    "Tensor.numpy: its memory goes to a kernel": lambda x: torch.tensor(x.detach().numpy() * 2),
}


@pytest.mark.parametrize("message", UNSAFE)
def test_what_cannot_be_invariant_is_named_once_and_watch_raises(message):
    model, x = stack(Layer(), Layer(lambda self, x: UNSAFE[message](x))), rows()
    with pytest.warns(PrecisionWarning, match=f"1 is not invariant at .*{message}") as caught:
        fxprecision.apply(model, (x,), policy=body())
        model(x), model(x)
    assert len(caught) == 1
    with pytest.raises(CoverageError, match=message), fxprecision.watch(model):
        model(x)
    with fxprecision.watch(model):
        model[0](x)


def test_a_branch_that_the_example_did_not_take_warns_when_it_runs():
    model, x = stack(Layer(lambda self, x: x.cumprod(0) if len(x) == 3 else x)), rows()
    fxprecision.apply(model, (x,), policy=body())
    with pytest.warns(PrecisionWarning, match="0 is not invariant at aten::cumprod"):
        model(x[:3])


def test_watch_finds_a_weight_that_is_multiplied_outside_the_body():
    model, x = stack(Layer()), rows()
    with pytest.raises(CoverageError, match=r"0.proj is not invariant .* torch's own kernel"):
        fxprecision.verify(model, (x,), policy=body())
    fxprecision.apply(model, (x,), policy=body())
    with pytest.raises(CoverageError, match="call the module instead"), fxprecision.watch(model):
        model(x) @ model[0].proj.weight.T


def test_a_site_whose_rule_does_not_ask_for_invariance_is_named():
    model, policy = TinyMoE(), {"rules": [{"role": "lm_head"}, *body()["rules"]]}
    with pytest.warns(PrecisionWarning, match="lm_head is not invariant .* lacks batch_invariant"):
        fxprecision.apply(model, (tokens(),), policy=policy)
    with pytest.raises(CoverageError, match="lacks batch_invariant"):
        fxprecision.verify(model, (tokens(),))


def test_routing_replays_under_it():
    model, ids = TinyMoE(), tokens()
    fxprecision.apply(model, (ids,), policy="bitwise")
    with fxprecision.record_routing(model) as routing:
        want = model(ids)
    with fxprecision.replay_routing(model, routing.ids):
        assert torch.equal(model(ids), want)
    with fxprecision.replay_routing(model, (routing.ids + 1) % 8):
        assert not torch.equal(model(ids), want)


def test_sites_and_body_share_one_mode_also_beneath_a_mode_of_the_models():
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp, self.lm_head = nn.Linear(128, 128), nn.Linear(128, 50, bias=False)
            self.around, self.modes = contextlib.nullcontext, []

        def forward(self, x):
            self.modes = [type(mode).__name__ for mode in dispatcher.function_modes()]
            with self.around():
                return self.lm_head(self.mlp(x))

    model, x = Model().bfloat16(), torch.randn(5, 128).bfloat16()
    fxprecision.apply(model, (x,), policy="bitwise")
    want = model(x)
    assert model.modes == ["PolicyMode"]
    model.around = Passing
    with fxprecision.watch(model):
        assert torch.equal(model(x), want)
    assert not dispatcher.function_modes()
