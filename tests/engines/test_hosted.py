"""The model that an engine hosts under `bitwise`, on schedules and weights as engines give them."""

import copy
import functools
import random

import pytest
import torch

import fxprecision
from fxprecision.errors import CoverageError
from tests.support.helpers import BF16, slow

transformers = pytest.importorskip("transformers", minversion="5.27")
from transformers.core_model_loading import revert_weight_conversion  # noqa: E402

from fxprecision.engines.hosted import pages, startup_check  # noqa: E402
from fxprecision.engines.hosted.model import Hosted, blank  # noqa: E402
from fxprecision.engines.hosted.pages import Pages, Request  # noqa: E402
from tests.body.test_models import wide  # noqa: E402
from tests.support import zoo  # noqa: E402
from tests.support.zoo_table import NOT_HOSTED  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*selection bias")

BITWISE, BLOCK = fxprecision.Policy.load("bitwise"), 16
TEXT = [name for name in zoo.ALL if not NOT_HOSTED.get(name, "").startswith("not a")]


def empty_like(model):
    config, auto = copy.deepcopy(model.config), transformers.AutoModelForCausalLM
    return Hosted(blank(auto, config, torch.device("cpu"), dtype=BF16))


def as_saved(model):
    model._weight_conversions = None  # as for a model that was never loaded
    return list(revert_weight_conversion(model, model.state_dict()).items())


def hosted(model):
    own = empty_like(model)
    own.weights.load(as_saved(model))
    startup_check.bind(own, BITWISE, 128)
    return own


class Engine:
    """Pages for some sequences, in shuffled blocks that begin as NaN."""

    def __init__(self, own, sequences):
        self.own, self.sequences = own, sequences
        self.table = torch.randperm(len(sequences) * 8, dtype=torch.int32).view(-1, 8)
        shapes = [k and (self.table.numel(), BLOCK, *k.shape()) for k in own.layers]
        self.blocks = [shape and torch.full(shape, torch.nan, dtype=BF16) for shape in shapes]

    @torch.no_grad()
    def step(self, spans):
        """Return the logits of each (row, cached, new)."""
        requests, ids, slots = [], [], []
        for row, cached, new in spans:
            requests.append(Request(cached, new, sum(map(len, ids)), row))
            at = torch.arange(cached, cached + new)
            ids.append(self.sequences[row][at].int())
            slots.append(self.table[row, at // BLOCK] * BLOCK + at % BLOCK)
        slots = torch.cat(slots)
        given = [None if b is None else Pages(b, self.table, slots) for b in self.blocks]
        hidden = self.own.hidden_states(torch.cat(ids), requests, given)
        return self.own.logits(hidden).split([new for *_, new in spans])


@pytest.mark.parametrize(
    "name", [name if name in ("granitemoe", "gpt_oss", "doge") else slow(name) for name in TEXT]
)
def test_any_schedule_gives_a_trainers_logits_or_the_model_is_refused(name):
    if name in NOT_HOSTED:
        why = "cache of its own" if name == "minimax" else "not invariant|more than keys and values"
        with pytest.raises(CoverageError, match=why):
            hosted(zoo.build(name)[0])
        return
    narrow = {} if name in ("gpt2", "dbrx") else {"hidden_size": 128}  # they name it otherwise
    model, chance = wide(name, **narrow), random.Random(0)
    sequences = [torch.randint(3, 256, (length,)) for length in (100, 57, 9, 70)]
    engine, done = Engine(hosted(model), sequences), [0] * 4
    fxprecision.apply(model, policy=BITWISE)
    want = [model(ids[None], use_cache=False).logits[0] for ids in sequences]
    while rows := [row for row, ids in enumerate(sequences) if done[row] < len(ids)]:
        spans = [
            (row, done[row], min(chance.choice((1, 1, 3, 45)), len(sequences[row]) - done[row]))
            for row in chance.sample(rows, max(1, len(rows) - 1))
        ]
        for (row, cached, new), got in zip(spans, engine.step(spans), strict=True):
            assert torch.equal(got, want[row][cached : cached + new])
            done[row] += new


@pytest.mark.parametrize(("written", "new"), [(64, 1), (1, 64)])
def test_a_request_reads_a_prefix_that_another_writes_in_the_same_step(written, new):
    own, ids = hosted(zoo.build("llama")[0]), torch.randint(3, 256, (128,))
    engine = Engine(own, [ids, ids])
    engine.table[1, :4] = engine.table[0, :4]
    if written < 64:
        engine.step([(0, 0, 64 - written)])
    got, _ = engine.step([(1, 64, new), (0, 64 - written, written)])
    assert torch.equal(got, own.model(ids[None]).logits[0, 64 : 64 + new])


def test_decoding_shares_a_pass_within_a_bound_on_memory():
    decoding = [Request(1000 + row, 1, row, row) for row in range(100)]
    groups = pages.grouped([*decoding, Request(0, 500, 100, 100), Request(0, 480, 600, 101)])
    assert [len(group) for group in groups] == [2, 61, 39]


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
        Engine(own, [torch.ones(3)]).step([(0, 0, 3)])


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
