"""Recording transformers' `generate`: right for the tokens that it kept, or an error."""

import pytest
import torch

import fxprecision
from tests.replay.models import by_token, experts_that_ran, language_model

PROMPT = torch.tensor([[5, 6, 7, 8, 9, 5, 6, 7, 8, 9, 5, 6]])


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = language_model()
    fxprecision.apply(model, policy="bitwise")  # so that one pass must choose as decoding did
    return model


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"prompt_lookup_num_tokens": 3},
        lambda: {"assistant_model": language_model(num_hidden_layers=1)},
        lambda: {"use_cache": False},
        lambda: {"cache_implementation": "static"},
        lambda: {"prefill_chunk_size": 5},
        lambda: {"do_sample": True, "num_return_sequences": 3},
    ],
    ids=["lookup", "assistant", "no cache", "static cache", "chunks", "several"],
)
def test_a_recording_covers_the_tokens_that_were_kept(model, options):
    with fxprecision.record_routing(model) as routing:
        sequences = model.generate(PROMPT, max_new_tokens=8, **options())
    with experts_that_ran(model) as ran, torch.no_grad():
        model(sequences[:, :-1])
    assert torch.equal(routing.ids, by_token(ran, len(sequences)))


@pytest.mark.parametrize(
    ("options", "message"), [({"num_beams": 2}, "beam"), ({"guidance_scale": 2.0}, "guidance")]
)
def test_rows_that_are_not_one_sequence_each_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message), fxprecision.record_routing(model):
        model.generate(PROMPT, max_new_tokens=3, **options)


@pytest.mark.parametrize("use_cache", [False, True])
def test_several_batches_are_refused(model, use_cache):
    with fxprecision.record_routing(model) as routing:
        for batch in torch.arange(3, 27).view(2, 2, 6):
            model(batch, use_cache=use_cache)
    with pytest.raises(ValueError, match="a block of its own"):
        _ = routing.ids


def test_continuous_batching_is_refused():
    model, transformers = language_model(), pytest.importorskip("transformers")
    sizes = transformers.ContinuousBatchingConfig(num_blocks=16, page_size=16, max_batch_tokens=64)
    config = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1)

    def record():
        with fxprecision.record_routing(model) as routing:
            model.generate_batch(
                [[5, 6, 7], [10, 11]], config, continuous_batching_config=sizes, progress_bar=False
            )
        return routing.ids

    with pytest.raises(ValueError, match=r"continuous batching|did not run"):
        record()
