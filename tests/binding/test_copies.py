"""Sites that the example run does not reach, or that come wrapped, saved or as a weight alone."""

import warnings

import pytest
import torch
from torch import nn

import fxprecision
from fxprecision import events
from tests.replay.models import language_model
from tests.support.helpers import (
    BF16,
    BOUND,
    FP32,
    Block,
    TinyMoE,
    error,
    exact,
    head,
    randn,
    tokens,
)


def gates_errors(gate, run):
    found = []
    with gate.register_forward_hook(lambda _, args, out: found.append((args[0], out))):
        run()
    logits = [(x.flatten(0, -2), (out[0] if isinstance(out, tuple) else out)) for x, out in found]
    return [error(got.flatten(0, -2), exact(x, gate.weight)) for x, got in logits]


def test_a_layer_that_runs_only_in_training():
    model = TinyMoE()
    model.mtp = Block(32, 8).to(BF16)
    report = fxprecision.apply(model, (tokens(),)).report
    assert "mtp.gate.weight" in {site.weight for site in report.sites}
    (found,) = gates_errors(model.mtp.gate, lambda: model.mtp(randn(2, 8, 32)))
    assert found < BOUND


def test_the_layers_that_transformers_builds_for_drafts():
    model = language_model("glm4_moe", first_k_dense_replace=0, num_mtp_layers=1)
    from transformers.modeling_layers import MtpModel

    draft = MtpModel(model, 1).to(BF16)
    (sparse,) = (module for module in draft.modules() if hasattr(module, "experts"))
    with events.op_calls.collected() as served:
        sparse(randn(1, 8, 64))
    assert [each.address for each in served] == [sparse.gate.weight.data_ptr()]


def test_an_engine_around_the_model():
    class Engine(nn.Module):
        """As DeepSpeed's: it forwards attributes, but its `config` is a dict."""

        def __init__(self, module):
            super().__init__()
            self.module, self.config = module, {"train_batch_size": 2}

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self._modules["module"], name)

        def forward(self, *args, **kwargs):
            return self.module(*args, **kwargs)

    engine = Engine(language_model(bound=False))
    assert len(fxprecision.apply(engine).report.sites) == 3
    assert engine(tokens()).logits.dtype == FP32


def test_routers_trained_in_fp32_come_back(tmp_path):
    model = language_model(bound=False)
    handle = fxprecision.apply(model, policy="glm-4.5", convert_weights=True)
    trained = model.model.layers[0].mlp.gate.weight
    trained.data += 1e-4 * torch.randn_like(trained)
    model.save_pretrained(tmp_path)
    load = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    again = load(tmp_path)
    with pytest.raises(fxprecision.CoverageError, match="loading has rounded it"):
        fxprecision.verify(again)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxprecision.PrecisionWarning)
        fxprecision.apply(again)
    assert torch.equal(again.model.layers[0].mlp.gate.weight, trained)
    with pytest.warns(fxprecision.PrecisionWarning, match="rounds trained weights"):
        handle.remove()


def test_enforce_ends_with_its_block_and_needs_a_bound_model():
    model, x = head(randn(500, 128)), randn(4, 128)
    with pytest.raises(ValueError, match="apply"), fxprecision.enforce(model):
        pass
    fxprecision.apply(model, (x,))
    weight = model.lm_head.weight
    with pytest.raises(KeyError), fxprecision.enforce(model):
        inside = torch.cat([x @ part.T for part in weight.split(200)], -1), model(x)
        raise KeyError
    assert max(error(each, exact(x, weight)) for each in inside) < BOUND
    assert (x @ weight.T).dtype == BF16


def test_a_backward_pass_that_branches_on_dtypes():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return (x @ weight.t()).float().logsumexp(-1).sum()

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            logits, total = x @ weight.t(), torch.zeros_like(weight)
            slope = (logits.float().softmax(-1) * grad).to(logits.dtype)
            if total.dtype == slope.dtype:
                return None, slope.t() @ x
            return None, total.addmm_(slope.float().t(), x.float())

    model = head(randn(500, 64, scale=0.2), lambda m, x: Loss.apply(x, m.lm_head.weight))
    x, weight = randn(8, 64), model.lm_head.weight
    fxprecision.apply(model, (x,))
    model(x).backward()
    assert error(weight.grad, exact(x, weight).softmax(-1).T @ x.double()) < 4e-3


@torch.no_grad()
def test_a_projection_as_wide_as_the_vocabulary_is_no_head():
    model = language_model(vocab_size=32)  # the width of its keys
    with fxprecision.watch(model) as watched:
        model(torch.tensor([[5, 6, 7]]))
    assert [site.role for site in watched.report.sites].count("lm_head") == 1


def test_the_example_run_moves_no_counter():
    model = TinyMoE(layers=1)
    model.load = torch.zeros(8)

    def count(_, __, logits):
        model.load += logits.detach().flatten(0, -2).sum(0)

    model.layers[0].gate.register_forward_hook(count)
    fxprecision.apply(model, (tokens(),))
    assert not model.load.any()
