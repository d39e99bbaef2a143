"""Every model and every log-prob of a trainer is under the policy, and its log proves it."""

import warnings

import pytest
import torch

import fxprecision
from fxprecision import PrecisionWarning

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
import transformers  # noqa: E402

from tests.engines.trainers import setups  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")
GAP = "fxprecision/logprob_gap"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return setups.checkpoint(tmp_path_factory.mktemp("moe"), hidden_size=256)


def lora(**options):
    return peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)


def gaps_of(trainer):
    trainer.train()
    return [step[GAP] for step in trainer.state.log_history[:-1]]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GRPO", {}),
        ("GRPO", {"num_iterations": 2, "max_steps": 3, "temperature": 0.7}),
        ("GRPO", {"gradient_accumulation_steps": 2, "bf16": True}),
        ("GRPO", {"peft_config": lora(target_modules=["q_proj"]), "bf16": True}),
        ("RLOO", {}),
    ],
    ids=["default", "off policy", "accumulated", "lora", "rloo"],
)
def test_the_gap_is_logged_at_every_step_and_is_0(folder, kind, options):
    trainer = setups.trainer(kind, folder, **options)
    fxprecision.apply(trainer, policy="bitwise", replay=kind == "RLOO")
    assert gaps_of(trainer) == [0] * trainer.args.max_steps


def test_the_gap_is_the_largest_difference_and_costs_no_pass(folder):
    from tests.engines.trainers.test_bitwise import grpo, sampled_and_trained

    counts = []
    for bound in (False, True):
        trainer, calls = grpo(folder, max_steps=1), []
        handle = fxprecision.apply(trainer)
        if not bound:
            handle.remove()
        trainer.model.model.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        sampled, trained = sampled_and_trained(trainer)
        counts.append(len(calls))
        assert (GAP in trainer.state.log_history[0]) == bound
    assert trainer.state.log_history[0][GAP] == float((sampled - trained).abs().max()) > 0
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_k": 5}, "set top_k=0"),
        ({"generation_kwargs": {"temperature": 0.5}}, "set temperature=1.0"),
        ({"peft_config": lora(target_modules="all-linear", lora_dropout=0.2)}, "disable_dropout"),
    ],
    ids=["top_k", "temperature", "dropout"],
)
def test_a_gap_warns_once_with_its_cause(tmp_path, options, cause):
    trainer = setups.trainer("GRPO", setups.checkpoint(tmp_path, "Llama"), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fxprecision.apply(trainer, policy="bitwise")
        assert min(gaps_of(trainer)) > 0
    said = [str(each.message) for each in caught if each.category is PrecisionWarning]
    assert [cause in line for line in said] == [True, True]
    assert "log-probs differ by" in said[1]


def test_binding_the_model_alone_points_to_the_trainer(folder):
    trainer = setups.trainer("SFT", folder, max_steps=1)
    fxprecision.apply(trainer.model)
    with pytest.warns(PrecisionWarning, match="pass the trainer to fxprecision.apply"):
        trainer.train()


@pytest.mark.parametrize("policy", ["accurate", "bitwise"])
def test_a_reward_model_is_bound_and_released(folder, policy):
    trainer = setups.trainer("GRPO", folder)
    config = transformers.AutoConfig.from_pretrained(folder, num_labels=1)
    judge = transformers.AutoModelForSequenceClassification.from_config(
        config, dtype=torch.bfloat16
    )
    trainer.reward_funcs.append(judge.eval())
    before = set(vars(trainer))
    with fxprecision.apply(trainer, policy=policy):
        assert len(fxprecision.verify(judge).sites) == 2
    assert set(vars(trainer)) == before
    with pytest.raises(fxprecision.CoverageError):
        fxprecision.verify(judge, policy=policy)


def test_precomputed_reference_log_probs_are_computed_again(folder):
    trainer = setups.trainer("DPO", folder, precompute_ref_log_probs=True, max_steps=1)
    own = trainer.train_dataset
    with fxprecision.apply(trainer, policy="bitwise"):
        trainer.train()
    assert trainer.state.log_history[0]["rewards/chosen"] == pytest.approx(0, abs=1e-6)
    assert trainer.train_dataset is own
    with pytest.warns(PrecisionWarning, match="precompute_ref_log_probs=False"):
        fxprecision.apply(trainer, policy="bitwise")  # the reference has been trained away
    assert trainer.train_dataset is own


def test_a_student_and_its_teacher_and_their_heads(folder):
    import datasets

    rows = [
        {"prompt": [{"role": "user", "content": " ".join(setups.WORDS[i : i + 5])}]}
        for i in range(2, 6)
    ]
    tokenizer = setups.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    half = {"dtype": "bfloat16"}
    args = trl.DistillationConfig(
        f"{folder}/run", use_cpu=True, max_steps=1, logging_steps=1, max_completion_length=6,
        per_device_train_batch_size=4, report_to=[], save_strategy="no", disable_tqdm=True,
        model_init_kwargs=half, teacher_model_init_kwargs=half,
    )  # fmt: skip
    trainer = trl.DistillationTrainer(
        folder, teacher_model=folder, args=args, processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows),
    )  # fmt: skip
    fxprecision.apply(trainer, policy="bitwise")
    with fxprecision.watch(trainer.model), fxprecision.watch(*trainer.teacher_models.values()):
        trainer.train()
    assert float(trainer.state.log_history[0]["loss"]) == pytest.approx(0, abs=1e-9)
