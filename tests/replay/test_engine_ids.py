"""Ids as vLLM and SGLang return them: an array for each sequence, and a column for each layer."""

import pytest
import torch

import fxprecision
from tests.replay.models import by_token, experts_that_ran, language_model, random_ids

LENGTHS = (9, 5, 1, 7)


@pytest.fixture(scope="module")
def model():
    return language_model("glm4_moe", num_hidden_layers=3, first_k_dense_replace=1)


def engine_ids(lacking=1):
    arrays = [random_ids(length - lacking, 3).to(torch.uint8).numpy() for length in LENGTHS]
    for each in arrays:
        each[:, 0] = 0  # the dense layer
    return arrays


def ran_under(model, arrays, shape, **inputs):
    with fxprecision.replay_routing(model, arrays, **inputs), experts_that_ran(model) as ran:
        model(torch.randint(128, shape), use_cache=False, **inputs)
    return by_token(ran, shape[0])


def assert_met(arrays, sequences):
    for given, met in zip(arrays, sequences, strict=True):
        assert met[: len(given)].tolist() == given[:, 1:].tolist()


@pytest.mark.parametrize("lacking", [0, 1])
@pytest.mark.parametrize("starts", [(0, 0, 0, 0), (1, 5, 9, 3), (0, 2, 4, 1)])
def test_padded_rows(model, starts, lacking):
    offsets = torch.arange(10) - torch.tensor(starts)[:, None]
    mask, arrays = (offsets >= 0) & (offsets < torch.tensor(LENGTHS)[:, None]), engine_ids(lacking)
    met = ran_under(model, arrays, (4, 10), attention_mask=mask.long())
    assert_met(arrays, met[mask].split(LENGTHS))


@pytest.mark.parametrize("rows", [1, 2])
def test_packed_rows(model, rows):
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    inputs, arrays = {"position_ids": positions}, engine_ids()
    real = torch.ones(1, 22, dtype=torch.bool)
    if rows == 2:
        real = torch.arange(14) < torch.tensor([[14], [8]])
        positions = torch.zeros(2, 14, dtype=torch.long).masked_scatter(real, positions)
        inputs = {"position_ids": positions, "attention_mask": real.long()}
    assert_met(arrays, ran_under(model, arrays, real.shape, **inputs)[real].split(LENGTHS))


@pytest.mark.parametrize("fed", [8, 9])
def test_one_sequence_needs_no_mask_with_or_without_its_last_token(model, fed):
    arrays = engine_ids()[:1]
    assert_met(arrays, ran_under(model, arrays, (1, fed)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: arrays[:3], "4 sequences, but there are ids for 3"),
        (lambda arrays: [arrays[0][:5], *arrays[1:]], "sequence 0 has 9 tokens, but ids for 5"),
        (lambda arrays: [each[:, :1] for each in arrays], "2 routers or 3 layers"),
        (lambda arrays: [each * 0 for each in arrays], "repeated"),
    ],
)
def test_ids_that_do_not_fit_are_named(model, change, message):
    mask = torch.arange(9) < torch.tensor(LENGTHS)[:, None]
    with pytest.raises(ValueError, match=message):
        ran_under(model, change(engine_ids()), (4, 9), attention_mask=mask)
