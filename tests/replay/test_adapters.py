"""peft's LoRA on a router, which `all-linear` includes. It parametrizes the weight in each call."""

import pytest
import torch

import fxprecision
from tests.replay.models import by_token, experts_that_ran, language_model, random_ids
from tests.support.helpers import BOUND, error, exact

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")


def adapted(model):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config), model.model.layers[0].mlp.gate


def test_the_router_is_exact_with_the_adapter_on_and_off():
    (model, gate), x = adapted(language_model(bound=False)), torch.randn(5, 64).bfloat16()
    fxprecision.apply(model)
    weight = gate.base_layer.weight
    assert error(gate(x)[0], exact(x, weight + gate.get_delta_weight("default"))) < BOUND
    fxprecision.verify(model)
    with model.disable_adapter():
        assert error(gate(x)[0], exact(x, weight)) < BOUND


def test_an_adapter_that_comes_after_apply_warns_until_the_model_is_bound_again():
    (model, gate), x = adapted(language_model()), torch.randn(5, 64).bfloat16()
    with pytest.warns(fxprecision.PrecisionWarning, match="parametrized; call apply again"):
        assert gate(x)[0].dtype == torch.bfloat16
    fxprecision.apply(model)
    assert gate(x)[0].dtype == torch.float32


@pytest.mark.parametrize("policy", ["accurate", "fp32-lm-head", "bitwise"])
def test_its_routing_replays_with_the_same_gradients_under_checkpointing(policy):
    model, gate = adapted(language_model(bound=False).train())
    tokens, ids, grads = torch.randint(1, 128, (2, 6)), random_ids(2, 6, 2), []
    fxprecision.apply(model, policy=policy)
    for _ in range(2):
        with experts_that_ran(model) as ran, fxprecision.replay_routing(model, ids):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        assert torch.equal(by_token(ran, 2), ids)
        grads += torch.autograd.grad(loss, gate.lora_A["default"].weight)
        model.gradient_checkpointing_enable()
    assert grads[0].any() and torch.equal(*grads)
