"""`apply(trainer, replay=True)` in the real trainers, judged by the experts that really ran."""

import pytest
import torch

import fxprecision
from tests.replay.models import by_token, experts_that_ran

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
from tests.engines.trainers import setups  # noqa: E402

LAYERS = 2
SEVERAL_UPDATES = {"num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4}


def built(kind, folder, lora=False, **options):
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    options = SEVERAL_UPDATES | {"learning_rate": 3e-2} | options
    # Many tokens end a completion, and the prompts differ in length: both sides are padded.
    options["generation_kwargs"] = {"eos_token_id": list(range(1, 40))}
    trainer = setups.trainer(kind, folder, adapter if lora else None, words=10, **options)
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row, i: {"prompt": " ".join(row["prompt"].split()[: 10 - i])}, with_indices=True
    )
    return trainer


def spy_on(trainer, ran):
    """Return a list that gains, for each row of each pass, what its tokens met then and before."""
    model, sampled, passes = trainer.model, {}, []
    generate, score = model.generate, trainer._get_per_token_logps_and_entropies

    def noting_generate(**inputs):
        ran.clear()
        sequences = generate(**inputs)
        steps = [by_token(ran[i : i + LAYERS], len(sequences)) for i in range(0, len(ran), LAYERS)]
        starts = (inputs["attention_mask"] == 0).sum(1)
        for tokens, ids, start in zip(sequences, torch.cat(steps, 1), starts, strict=True):
            for end in range(start + 1, len(tokens)):
                sampled[tuple(tokens[start:end].tolist())] = ids[end - 1].tolist()
        return sequences

    def noting_score(scored, tokens, mask, *args, **kwargs):
        ran.clear()
        result = score(scored, tokens, mask, *args, **kwargs)
        if ran:  # and so not the reference model, unless that is this one without its adapter
            chunks = [torch.stack(ran[i : i + LAYERS], 1) for i in range(0, len(ran), LAYERS)]
            met, same = torch.cat(chunks).unflatten(0, tokens.shape), []
            for own, ids, real in zip(tokens, met, mask.bool(), strict=True):
                for end, each in enumerate(ids[real][:-1], 1):
                    same.append(sampled[tuple(own[real][:end].tolist())] == each.tolist())
            is_policy = not any(getattr(m, "_disable_adapters", False) for m in model.modules())
            passes.append((is_policy, torch.tensor(same).float().mean().item()))
        return result

    model.generate, trainer._get_per_token_logps_and_entropies = noting_generate, noting_score
    return passes


def shares_that_met_their_experts(trainer, replay):
    fxprecision.apply(trainer, replay=replay)
    with experts_that_ran(trainer.model) as ran:
        passes = spy_on(trainer, ran)
        trainer.train()
    assert trainer.state.global_step == 4
    return [[share for own, share in passes if own == policy] for policy in (True, False)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GRPO", {}),
        ("GRPO", {"gradient_checkpointing_kwargs": {"use_reentrant": True}, "bf16": True}),
        ("GRPO", {"gradient_checkpointing": False, "steps_per_generation": 4}),
        ("GRPO", {"lora": True}),
        ("RLOO", {}),
    ],
)
def test_every_token_meets_its_rollouts_experts(tmp_path, kind, options):
    trainer = built(kind, setups.checkpoint(tmp_path), **options)
    policy, reference = shares_that_met_their_experts(trainer, replay=True)
    assert len(policy) >= 8
    assert set(policy) == {1}
    if "lora" in options:  # the reference model chooses for itself
        assert min(reference) < 0.9


def test_without_replay_most_tokens_meet_others(tmp_path):
    trainer = built("GRPO", setups.checkpoint(tmp_path))
    assert min(shares_that_met_their_experts(trainer, replay=False)[0]) < 0.5


def test_checkpointing_changes_no_update(tmp_path):
    def trained(checkpoints):
        trainer = built("GRPO", setups.checkpoint(tmp_path), gradient_checkpointing=checkpoints)
        with fxprecision.apply(trainer, replay=True):
            trainer.train()
        assert "compute_loss" not in vars(trainer)
        return trainer.model.parameters()

    assert all(map(torch.equal, trained(True), trained(False)))


def test_a_trainer_without_rollouts_is_refused(tmp_path):
    trainer = setups.trainer("SFT", setups.checkpoint(tmp_path))
    with pytest.raises(ValueError, match="SFTTrainer has no rollouts"):
        fxprecision.apply(trainer, replay=True)
    assert trainer.model(torch.ones(1, 2, dtype=torch.long)).logits.dtype == torch.bfloat16
