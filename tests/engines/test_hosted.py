"""The model that an engine hosts under `bitwise`, on schedules and weights as engines give them."""

import copy
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fxprecision
from fxprecision.errors import CoverageError
from tests.support.helpers import BF16, python, slow

transformers = pytest.importorskip("transformers", minversion="5.27")
from transformers.core_model_loading import revert_weight_conversion  # noqa: E402

from fxprecision.engines.hosted import routing, startup_check  # noqa: E402
from fxprecision.engines.hosted.building import blank  # noqa: E402
from fxprecision.engines.hosted.model import Hosted  # noqa: E402
from fxprecision.engines.hosted.startup_check import Served  # noqa: E402
from tests.body.test_models import wide  # noqa: E402
from tests.support import zoo  # noqa: E402
from tests.support.zoo_table import NOT_HOSTED  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*selection bias")

BITWISE = fxprecision.Policy.load("bitwise")
TEXT = [name for name in zoo.ALL if not NOT_HOSTED.get(name, "").startswith("not a")]


def empty_like(model):
    return Hosted(blank(copy.deepcopy(model.config), torch.device("cpu"), dtype=BF16))


def as_saved(model):
    model._weight_conversions = None  # as for a model that was never loaded
    return list(revert_weight_conversion(model, model.state_dict()).items())


def hosted(model):
    own = empty_like(model)
    own.weights.load(as_saved(model))
    startup_check.bind(own, BITWISE, 128)
    return own


QUICK = "granitemoe", "gpt_oss", "doge", "qwen3_next", "deepseek_v32", "llama4_text"


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in TEXT])
@torch.no_grad()
def test_any_schedule_gives_a_trainers_logits_or_the_model_is_refused(name):
    if name in NOT_HOSTED:
        with pytest.raises(CoverageError, match=r"not invariant|more than keys|mask of its own"):
            hosted(zoo.build(name)[0])
        return
    model, chance = wide(name, hidden_size=128), random.Random(0)
    sequences = [torch.randint(3, 256, (length,)) for length in (100, 57, 9, 70)]
    engine = Served(hosted(model), sequences, page=chance.choice((1, 16)))
    fxprecision.apply(model, policy=BITWISE)
    want = [model(ids[None], use_cache=False).logits[0] for ids in sequences]
    while left := {
        row: n for row, ids in enumerate(sequences) if (n := len(ids) - engine.done[row])
    }:
        rows = chance.sample(list(left), max(1, len(left) - 1))
        counts = {row: min(chance.choice((1, 1, 3, 45)), left[row]) for row in rows}
        for row, got in zip(counts, engine.step(counts), strict=True):
            assert torch.equal(got, want[row][engine.done[row] - len(got) : engine.done[row]])


@pytest.mark.parametrize("names", ["granitemoe", slow("llama gemma2 qwen3_next glm4_moe gpt_oss")])
def test_a_tied_head_is_sharded_whatever_the_vocabulary(names, tmp_path):
    def rank(number):
        arguments = ("-m", "tests.engines.hosted_ranks", number, tmp_path / "store", *names.split())
        return python(*arguments, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)

    with ThreadPoolExecutor(2) as pool:
        for done in list(pool.map(rank, (0, 1))):
            want = [f"{name} True True" for name in names.split()]
            assert done.stdout.splitlines() == want, done.stderr[-3000:]


@pytest.mark.parametrize("name", ["qwen3_moe", "phimoe", "deepseek_v3"])
@torch.no_grad()
def test_the_engine_hears_the_experts_that_a_trainer_records(name):
    model, heard = zoo.build(name)[0], {}
    own, sequences = hosted(model), [torch.randint(3, 256, (n,)) for n in (9, 4)]
    for each in routing.follow(own):
        each.capture_fn = functools.partial(heard.__setitem__, each.layer_id)
    Served(own, sequences).step({0: 9, 1: 4})
    fxprecision.apply(model, policy=BITWISE)
    with fxprecision.record_routing(model) as recorded:
        model(sequences[1][None])
    assert [f"layers.{at}." in name for at, name in zip(heard, recorded.routers, strict=True)] == [
        True
    ] * len(heard)
    assert torch.equal(torch.stack([*heard.values()], 1)[9:], recorded.ids[0])


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe", "gpt2"])
def test_weights_load_in_any_order_and_from_a_reused_buffer(name):
    model = zoo.build(name)[0]
    for pairs in (list(model.named_parameters()), as_saved(model)):
        own, filled = empty_like(model), set()
        for key, tensor in random.Random(0).sample(pairs, len(pairs)):
            filled |= own.weights.load([(key, buffer := tensor.detach().clone())])
            buffer.fill_(torch.nan)
        assert filled == model.state_dict().keys()
        torch.testing.assert_close(own.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_weights_that_do_not_fit_are_errors():
    model = zoo.build("qwen3_moe", tie_word_embeddings=True)[0]
    own, table = empty_like(model), model.lm_head.weight
    own.weights.load([*as_saved(model), ("mtp.weight", table)])
    startup_check.bind(own, BITWISE, 128)
    own.weights.load([("mtp.weight", table)])  # the checkpoint has always had it
    for weights, cause in (
        ([("model.lm_head.wieght", table)], "has no such weight"),
        ([("lm_head.weight", table[:1])], r"has the shape \(1, 64\)"),
        ([("model.embed_tokens.weight", table), ("lm_head.weight", -table)], "are one"),
    ):
        with pytest.raises(ValueError, match=cause):
            own.weights.load(weights)
    assert torch.equal(own.model.lm_head.weight, table)
    own.weights.load([pair for pair in as_saved(model) if ".experts.0." in pair[0]])
    with pytest.raises(RuntimeError, match=r"only some parts of model\.layers\.0\.mlp\.experts"):
        Served(own, [torch.ones(3)]).step({0: 3})


def test_a_checkpoint_without_a_buffer_is_refused():
    model = zoo.build("glm4_moe")[0]
    own = empty_like(model)
    own.weights.load(model.named_parameters())
    with pytest.raises(CoverageError, match=r"lacks .*e_score_correction_bias"):
        startup_check.bind(own, BITWISE, 128)


@pytest.mark.parametrize("field", ["ignore", "targets"])
def test_a_rule_for_part_of_the_body_is_refused(field):
    given = BITWISE.to_dict()
    given["rules"][-1][field] = ["model.layers.1"]
    with pytest.raises(CoverageError, match="the rule for the body leaves out"):
        startup_check.bind(empty_like(zoo.build("llama")[0]), fxprecision.Policy.load(given), 128)


def test_a_model_whose_served_bits_differ_is_refused(monkeypatch):
    model = zoo.build("llama")[0]
    forward = type(model).forward

    @functools.wraps(forward)  # with no position_ids in its signature, `apply` would object first
    def scaled(self, input_ids=None, **named):  # outside the decoder, which an engine calls
        return forward(self, inputs_embeds=self.model.embed_tokens(input_ids) * 2, **named)

    monkeypatch.setattr(type(model), "forward", scaled)
    with pytest.raises(CoverageError, match="not those of a trainer's pass"):
        hosted(model)
