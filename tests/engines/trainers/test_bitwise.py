"""`bitwise` in the real GRPOTrainer."""

import pytest
import torch

import fxprecision
from tests.support.helpers import error

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
from tests.engines.trainers import setups  # noqa: E402

TEMPERATURE = 0.7


def grpo(folder, lora=False, **options):
    adapter = peft.LoraConfig(  # on attention, experts and routers
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    options |= {"temperature": TEMPERATURE, "num_generations": 2, "beta": 0.0}
    trainer = setups.trainer("GRPO", folder, adapter if lora else None, words=12, **options)
    shorter = trainer.train_dataset.map(
        lambda row, i: {"prompt": " ".join(row["prompt"].split()[: 12 - i])}, with_indices=True
    )
    trainer.train_dataset = shorter  # so that the prompts are padded
    return trainer


def sampled_and_trained(trainer):
    """Train, and return each sampled token's log-prob as sampled, and as the loss took it."""
    sampled, pairs, model = {}, [], trainer.model
    generate, score = model.generate, trainer._get_per_token_logps_and_entropies

    def noting_generate(**inputs):
        config = inputs["generation_config"]
        config.output_logits = config.return_dict_in_generate = True
        out = generate(**inputs)
        new = out.sequences[:, -len(out.logits) :]
        shares = (torch.stack(out.logits, 1) / TEMPERATURE).log_softmax(-1)
        for ids, row in zip(out.sequences, shares.gather(-1, new[..., None])[..., 0], strict=True):
            sampled[tuple(ids[ids != 0].tolist())] = row
        return out.sequences

    def noting_score(model, ids, mask, count, *args, **kwargs):
        result = score(model, ids, mask, count, *args, **kwargs)
        assert result[0].requires_grad
        for own, live, row in zip(ids, mask[:, -count:].bool(), result[0].detach(), strict=True):
            pairs.append((sampled[tuple(own[own != 0].tolist())][:count][live], row[live]))
        return result

    model.generate, trainer._get_per_token_logps_and_entropies = noting_generate, noting_score
    trainer.train()
    return [torch.cat(side) for side in zip(*pairs, strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return setups.checkpoint(tmp_path_factory.mktemp("moe"), hidden_size=256)


@pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"lora": True},
        {"lora": True, "bf16": True},
    ],
    ids=["default", "reentrant", "lora", "lora under autocast"],
)
def test_the_sampler_and_the_loss_have_the_same_log_probs(folder, options):
    trainer = grpo(folder, **options)
    assert trainer.args.gradient_checkpointing
    fxprecision.apply(trainer, policy="bitwise")
    sampled, trained = sampled_and_trained(trainer)
    assert len(sampled) > 60
    assert torch.equal(sampled, trained)
    assert float(trainer.state.log_history[0]["grad_norm"]) > 0


@pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")
def test_a_hybrid_has_them_too_and_its_gradients_are_the_models_own(tmp_path):
    trainer = grpo(setups.checkpoint(tmp_path, "Qwen3_5MoeText", hidden_size=128))
    handle = fxprecision.apply(trainer, policy="bitwise")
    batches, compute_loss = [], trainer._compute_loss
    trainer._compute_loss = lambda m, inputs: batches.append(inputs) or compute_loss(m, inputs)
    sampled, trained = sampled_and_trained(trainer)
    assert len(sampled) > 60 and torch.equal(sampled, trained)
    del trainer._get_per_token_logps_and_entropies

    def gradients():
        trainer.model.zero_grad()
        compute_loss(trainer.model.train(), batches[0]).backward()
        return torch.cat([p.grad.flatten().float() for p in trainer.model.parameters()])

    ours = gradients()
    handle.remove()
    own = gradients()
    trainer.model.float()
    want = gradients()
    assert error(ours, want) < 1.1 * error(own, want) < 0.3


def test_exact_sites_alone_do_not_give_that(folder):
    trainer = grpo(folder, max_steps=1)
    fxprecision.apply(trainer, policy="reproducible")
    assert not torch.equal(*sampled_and_trained(trainer))


def test_with_replay_on_a_model_that_divides_its_logits_where_trl_multiplies(tmp_path):
    trainer = grpo(setups.checkpoint(tmp_path, "GraniteMoe", logits_scaling=6.0), max_steps=1)
    fxprecision.apply(trainer, policy="bitwise", replay=True)
    with fxprecision.watch(trainer.model) as watched:
        assert torch.equal(*sampled_and_trained(trainer))
    assert watched.report.body.calls["attention"]


def test_training_lowers_a_loss_as_it_does_without_the_policy(folder):
    losses = []
    for bound in (False, True):
        trainer = setups.trainer("SFT", folder, max_steps=8)
        if bound:
            fxprecision.apply(trainer, policy="bitwise")
        trainer.train()
        losses.append([float(step["loss"]) for step in trainer.state.log_history[:-1]])
    assert losses[1][-1] < losses[1][0] / 2
    assert losses[1] == pytest.approx(losses[0], abs=0.05)
