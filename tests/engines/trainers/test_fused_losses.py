"""The real fused heads of verl, Liger and cut-cross-entropy, against float64."""

import contextlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from tests.support.helpers import BOUND, error, exact, head, randn

transformers = pytest.importorskip("transformers", minversion="5.27")
pytest.importorskip("liger_kernel")

GRADIENT = 8e-3  # they round the logits' gradient and the sum to bf16


@pytest.fixture
def verl_forward(monkeypatch):
    """Load verl's head without its packages' `__init__`, which need Ray."""
    if (spec := importlib.util.find_spec("verl")) is None:
        pytest.skip("verl is not installed")
    loaded = None
    for name in ("utils.experimental.torch_functional", "models.transformers.dense_common"):
        path = f"{spec.submodule_search_locations[0]}/{name.replace('.', '/')}.py"
        found = importlib.util.spec_from_file_location(f"verl.{name}", path)
        loaded = importlib.util.module_from_spec(found)
        monkeypatch.setitem(sys.modules, found.name, loaded)
        found.loader.exec_module(loaded)
    return loaded.forward_with_torch_backend


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("patched_first", [True, False])
@pytest.mark.parametrize("back_end", ["torch", "liger"])
def test_verls_fused_head(verl_forward, back_end, patched_first, autocast):
    class Model(transformers.LlamaForCausalLM):  # verl patches the class
        _verl_fused_kernels_backend = back_end

    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=700)
    model, ids, seen = Model(config).bfloat16(), torch.randint(700, (2, 300)), []
    model.lm_head.weight.data.normal_(std=0.2)
    if patched_first:
        Model.forward = verl_forward
    fxprecision.apply(model)
    if not patched_first:
        model.__class__.forward = verl_forward
    model.model.norm.register_forward_hook(lambda _, __, hidden: seen.append(hidden))
    with fxprecision.watch(model):
        with torch.autocast("cpu", enabled=autocast):
            out = model(input_ids=ids, temperature=0.7, return_dict=True)
        seen[0].retain_grad()
        (out.log_probs.sum() + out.entropy.sum() / 4).backward()
    x, weight = (t.detach().double().requires_grad_() for t in (seen[0], model.lm_head.weight))
    shares = (exact(x, weight) / 0.7).log_softmax(-1)
    want, entropy = shares.gather(-1, ids.roll(-1, -1)[..., None])[..., 0], -shares.exp() * shares
    (want.sum() + entropy.sum() / 4).backward()
    assert error(out.log_probs, want) < BOUND
    assert error(model.lm_head.weight.grad, weight.grad) < GRADIENT
    assert error(seen[0].grad, x.grad) < GRADIENT


def liger_scaled(x, weight, labels):
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    return Function.apply(x, weight, labels, 1.0, -100, 1, True)[0].mean()


def liger_chunked(x, weight, labels, compiled=False):
    """With these options, ORPO's loss is the cross entropy of the first half of the rows."""
    from liger_kernel.chunked_loss import LigerFusedLinearORPOLoss

    loss = LigerFusedLinearORPOLoss(beta=0.0, compiled=compiled)
    x, labels = x.view(2, -1, x.shape[-1]), labels.view(2, -1)
    return loss(weight, torch.cat([x, x.detach()]), labels.repeat(2, 1))[0]


def liger_compiled(x, weight, labels):
    return liger_chunked(x, weight, labels, compiled=True)


def liger_grpo(x, weight, labels):
    """With these options, REINFORCE's loss is the cross entropy."""
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(
        beta=0.0, compiled=False, use_ref_model=False, loss_type="cispo", epsilon_high=5.0
    )
    mask = torch.ones(2, 32)
    return loss(x.view(2, 32, -1), weight, labels.view(2, 32), mask, torch.ones(2))[0]


def liger_triton(x, weight, labels):
    """Its GEMMs are torch's, and its Triton kernel runs under the interpreter."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def unseen(*args, **kwargs):  # as a real launch is: the interpreter copies with torch calls
        with torch._C.DisableTorchFunction():
            return launch(*args, **kwargs)

    with mock.patch.object(GridExecutor, "__call__", unseen):
        return LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)(weight, x, labels)


def cut_cross_entropy(x, weight, labels):
    cut = pytest.importorskip("cut_cross_entropy")
    return cut.linear_cross_entropy(x, weight, labels, impl="torch_compile")


@pytest.mark.parametrize(
    "loss",
    [liger_scaled, liger_chunked, liger_compiled, liger_grpo, liger_triton, cut_cross_entropy],
)
def test_enforce_covers_a_loss_outside_the_model(loss):
    model, labels = head(randn(700, 128, scale=0.2)), torch.randint(700, (64,))
    x, weight = randn(64, 128).requires_grad_(), model.lm_head.weight
    fxprecision.apply(model, (x,))
    leaves = [each.detach().double().requires_grad_() for each in (x, weight)]
    want = F.cross_entropy(exact(*leaves), labels)
    errors = []
    for block in (contextlib.nullcontext(), fxprecision.enforce(model)):
        with block:
            got = loss(x, weight, labels)
        errors.append(error(got, want))
    assert errors[1] < BOUND < errors[0]
    pairs = zip(
        torch.autograd.grad(got, (x, weight)), torch.autograd.grad(want, leaves), strict=True
    )
    assert max(error(*pair) for pair in pairs) < GRADIENT


def test_a_kernel_that_reads_the_weight_itself_is_a_warning():
    class Raw(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return torch.tensor(float(weight.data_ptr()))

    model = head(randn(700, 128))
    fxprecision.apply(model, (randn(4, 128),))
    with (
        pytest.warns(fxprecision.PrecisionWarning, match="no torch op"),
        fxprecision.enforce(model),
    ):
        Raw.apply(model.lm_head.weight)
