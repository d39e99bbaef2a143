"""The real TRL."""

import contextlib

import pytest
import torch

import fxprecision
from tests.support.helpers import BOUND, error, exact

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
from tests.engines.trainers import setups  # noqa: E402


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return setups.checkpoint(tmp_path_factory.mktemp("moe"))


@pytest.mark.parametrize("variant", ["default", "lora", "autocast"])
@pytest.mark.parametrize("kind", ["SFT", "GRPO", "DPO"])
def test_training_has_no_finding(kind, variant, folder):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    trainer = setups.trainer(
        kind, folder, adapter if variant == "lora" else None, bf16=variant == "autocast"
    )
    assert trainer.args.gradient_checkpointing
    fxprecision.apply(trainer)
    with fxprecision.watch(trainer.model):
        trainer.train()
    first = trainer.state.log_history[0]
    assert float(first["grad_norm"]) > 0
    if kind == "GRPO":
        assert float(first["kl"]) == 0


def test_watch_finds_trls_head_when_only_the_model_is_bound(folder):
    trainer = setups.trainer("GRPO", folder, max_steps=1)
    fxprecision.apply(trainer.model)
    with (
        pytest.raises(fxprecision.CoverageError, match="lm_head"),
        fxprecision.watch(trainer.model),
    ):
        trainer.train()


@pytest.mark.parametrize("policy", ["accurate", "reproducible"])
def test_both_paths_and_the_heads_gradient_match_float64(folder, policy):
    trainer = setups.trainer("GRPO", folder, temperature=0.7)
    fxprecision.apply(trainer, policy=policy)
    model, ids, seen = trainer.model, torch.randint(2, 512, (4, 12)), []
    model.model.norm.register_forward_hook(lambda _, __, hidden: seen.append(hidden.detach()))
    got = trainer._get_per_token_logps_and_entropies(model, ids, torch.ones_like(ids), 11)[0]
    weight = model.lm_head.weight.detach().double().requires_grad_()

    def picked(logits):
        return (logits[:, :-1] / 0.7).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    want, seed = picked(exact(seen[0], weight)), torch.randn(4, 11)
    assert error(got, want) < BOUND
    torch.autograd.backward([(got * seed).sum(), (want * seed).sum()])
    assert error(model.lm_head.weight.grad, weight.grad) < 1.01 * error(
        weight.grad.bfloat16(), weight.grad
    )
    with torch.no_grad():
        assert error(picked(model(ids).logits), picked(exact(seen[-1], weight))) < BOUND


def test_a_hook_that_has_moved_is_an_error(folder, monkeypatch):
    trainer = setups.trainer("SFT", folder)
    monkeypatch.delattr("trl.trainer.utils._ChunkedLogProbFunction")
    with pytest.raises(fxprecision.PolicyError, match="_ChunkedLogProbFunction"):
        fxprecision.apply(trainer)
    assert trainer.model(torch.ones(1, 2, dtype=torch.long)).logits.dtype == torch.bfloat16


def test_a_plain_trainer(folder, tmp_path):
    transformers = setups.transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    rows = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    with fxprecision.apply(trainer), fxprecision.watch(model):
        assert trainer.train().training_loss > 0
    assert model(torch.ones(1, 2, dtype=torch.long)).logits.dtype == torch.bfloat16


def test_each_copy_of_a_saved_head_is_exact(folder):
    adapter = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"
    )
    trainer = setups.trainer("SFT", folder, adapter)
    fxprecision.apply(trainer)
    with fxprecision.watch(trainer.model):
        trainer.train()
    tuned, ids = trainer.model.eval(), torch.randint(2, 512, (1, 24))
    heads = tuned.lm_head.modules_to_save["default"], tuned.lm_head.original_module
    assert not torch.equal(heads[0].weight, heads[1].weight)
    for own, block in zip(heads, (contextlib.nullcontext, tuned.disable_adapter), strict=True):
        with block():
            logits = exact(tuned.get_decoder()(ids).last_hidden_state, own.weight)
            want = logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
            got = tuned(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
            assert max(error(got, want), error(tuned(ids).logits, logits)) < BOUND
