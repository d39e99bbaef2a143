"""However rows are padded, packed or masked, each has the bits that it has alone."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fxprecision
from fxprecision.errors import PrecisionWarning
from tests.support.helpers import BF16, FP16, error, skip_inductor, slow

transformers = pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")

SIZES = dict(  # noqa: C408
    vocab_size=300, hidden_size=64, intermediate_size=96, num_hidden_layers=2, head_dim=16,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, pad_token_id=0,
)  # fmt: skip
KINDS = {
    "full": ("llama", {}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "all sliding": ("mistral", {"sliding_window": 8}),
    "some sliding": ("gemma2", {"sliding_window": 8, "attn_implementation": "eager"}),
    "chunked": (
        "llama4_text",
        {"attention_chunk_size": 8, "intermediate_size_mlp": 96, "attn_temperature_tuning": False},
    ),
}


def built(kind, auto="AutoModelForCausalLM", **options):
    name, own = KINDS.get(kind, (kind, {}))
    config = transformers.AutoConfig.for_model(name, **SIZES | own | options)
    return getattr(transformers, auto).from_config(config, dtype=BF16).eval()


def bound(*args, **options):
    model = built(*args, **options)
    assert fxprecision.apply(model, policy="bitwise").report.body.tried
    return model


def with_images():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"sliding_window": 8}, mm_tokens_per_image=4, image_token_index=299,
        vision_config=vision | {"num_attention_heads": 2, "image_size": 28},
    )  # fmt: skip
    return transformers.Gemma3ForConditionalGeneration._from_config(config, dtype=BF16).eval()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_packed_rows_with_a_cache_or_a_mask(kind):
    model, rows = bound(kind), [torch.randint(3, 290, (1, n)) for n in (13, 1, 21)]
    want = torch.cat([model(row).logits for row in rows], 1)
    ids, places = torch.cat(rows, 1), torch.cat([torch.arange(r.shape[1]) for r in rows])[None]
    assert torch.equal(model(ids, position_ids=places).logits, want)
    assert torch.equal(model(ids, torch.ones_like(ids), places).logits, want)
    ends = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 13, 14, 35]))
    assert torch.equal(model(ids, position_ids=places, **ends).logits, want)
    padded = [torch.nn.functional.pad(t, (2, 3)) for t in (ids, torch.ones_like(ids), places)]
    assert torch.equal(model(*padded).logits[:, 2:-3], want)


@pytest.mark.parametrize("kind", [*KINDS, "with images"])
def test_padding_between_turns_in_one_pass_and_in_generate(kind):
    model = with_images() if kind == "with images" else built(kind)
    fxprecision.apply(model, policy="bitwise")
    ids, mask = torch.randint(3, 290, (2, 30)), torch.ones(2, 30, dtype=torch.long)
    mask[0, :2] = mask[0, 10:13] = mask[0, 24:28] = 0
    real = mask[0].bool()
    got = model(input_ids=ids, attention_mask=mask).logits[0, real]
    assert torch.equal(got, model(input_ids=ids[:1, real]).logits[0])
    out = model.generate(
        ids, attention_mask=mask, min_new_tokens=9, max_new_tokens=9, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    alone = torch.cat([ids[0, real], out.sequences[0, 30:-1]])[None]
    assert torch.equal(torch.stack(out.logits, 1)[0], model(input_ids=alone).logits[0, -9:])


@pytest.mark.parametrize(
    ("prompt", "compiles"), [slow(20, "decoding"), (20, "both"), slow(6, "decoding")]
)
def test_compiled_code_goes_on_after_padding_between_turns(prompt, compiles):
    model, mask = bound("all sliding", num_hidden_layers=1), torch.ones(1, prompt + 5)
    ids, mask[0, prompt - 4 : prompt - 1] = torch.randint(3, 290, mask.shape), 0
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    cache = (compiled if compiles == "both" else model)(ids[:, :prompt], mask[:, :prompt]).cache
    for end in range(prompt + 1, prompt + 6):
        got = compiled(ids[:, end - 1 : end], mask[:, :end], cache=cache).logits[0]
    assert torch.equal(got, model(ids[:, mask[0].bool()]).logits[0, -1:])


@pytest.mark.parametrize("kind", ["all sliding", "some sliding"])
def test_a_static_cache_warns_of_padding_between_turns_and_of_no_other(kind):
    model, ids, mask = bound(kind), torch.randint(3, 290, (2, 20)), torch.ones(2, 20).long()
    options = {"max_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    mask[0, :3] = 0
    model.generate(ids, attention_mask=mask, **options)
    mask[0, 14:18] = 0
    with pytest.warns(PrecisionWarning, match="padding between two turns"):
        model.generate(ids, attention_mask=mask, **options)


def test_a_turn_that_was_padded_on_the_right_goes_on_from_its_cache():
    model, ids, mask = bound("all sliding"), torch.randint(3, 290, (2, 24)), torch.ones(2, 24)
    mask[0, 14:20] = 0
    cache = model(ids[:, :20], mask[:, :20]).cache
    got = model(ids[:, 20:], mask, cache=cache).logits[0]
    assert torch.equal(got, model(ids[:1, mask[0].bool()]).logits[0, -4:])


@pytest.mark.parametrize("kind", ["some sliding", slow("all sliding")])
def test_compiled_code_gets_the_same_masks(kind):
    model, ids, mask = bound(kind), torch.randint(3, 290, (1, 24)), torch.ones(1, 24)
    mask[0, 5:9] = 0
    places = torch.arange(24)[None] % 15
    want = model(ids, mask).logits[mask.bool()], model(ids, position_ids=places).logits
    model.compile(backend="eager", fullgraph=True)
    assert torch.equal(model(ids, mask).logits[mask.bool()], want[0])
    assert torch.equal(model(ids, position_ids=places).logits, want[1])


@pytest.mark.parametrize("kind", ["full", "eager", "all sliding"])
def test_a_mask_of_four_axes_gives_the_positions_too(kind):
    model, ids, owner = bound(kind), torch.randint(3, 290, (1, 30)), torch.arange(3, 33) // 6
    owner = owner.clamp(max=3)  # padding, and sequences of 6, 6 and 15 tokens
    distance = torch.arange(30)[:, None] - torch.arange(30)
    seen = (owner[:, None] == owner) & (owner > 0) & (distance >= 0)
    seen &= distance < getattr(model.config, "sliding_window", 30)
    added = torch.zeros(30, 30, dtype=BF16).masked_fill(~seen, torch.finfo(BF16).min)
    got = model(ids, (added if kind == "eager" else seen)[None, None]).logits
    assert torch.equal(got[:, 15:], model(ids[:, 15:]).logits)


def test_a_static_cache_cannot_skip_padding_and_says_so():
    model, mask = bound("all sliding"), torch.ones(1, 20)
    mask[0, 14:17] = 0
    with pytest.warns(PrecisionWarning, match="sliding window: .* pad on the left"):
        model(mask.long() * 5, mask, cache=transformers.StaticCache(model.config, 32))


@pytest.mark.parametrize(
    "auto", ["AutoModel", "AutoModelForTokenClassification", "AutoModelForSequenceClassification"]
)
def test_a_decoder_without_a_head_for_tokens(auto):
    model, ids = bound("qwen3", auto), torch.randint(3, 290, (2, 20))
    ids[0, :7] = 0
    padded, alone = model(ids, (ids != 0).long())[0][0], model(ids[:1, 7:])[0][0]
    assert torch.equal(padded[-len(alone) :], alone)


def test_a_scale_that_follows_the_length_is_named_at_once_with_its_remedy():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 2.0}
    with pytest.warns(PrecisionWarning, match="up to 64 tokens.* short_factor to long_factor"):
        bound("llama", rope_parameters=rope, max_position_embeddings=128)
    rope["short_factor"] = rope["long_factor"]
    model = bound("llama", rope_parameters=rope, max_position_embeddings=128)
    ids = torch.randint(3, 290, (1, 80))
    assert torch.equal(model(ids).logits[:, :50], model(ids[:, :50]).logits)


@pytest.mark.parametrize("policy", ["bitwise", "accurate"])
def test_autocast_does_not_round_the_weights_of_the_experts(policy):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model, seen = built("glm4_moe", **experts), []
    fxprecision.apply(model, policy=policy)
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, a: seen.append(a[2]))
    ids = torch.randint(3, 290, (1, 20))
    want = model(ids).logits
    for dtype in (BF16, FP16)[: 1 + (policy == "bitwise")]:
        with torch.autocast("cpu", dtype):
            assert torch.equal(model(ids).logits, want) or policy == "accurate"
        assert torch.equal(seen[-1], seen[0])


@pytest.mark.parametrize(
    ("given", "complaint"),
    [("attention_mask", "counts padding as positions"), ("position_ids", "packed sequences see")],
)
def test_the_backend_alone_says_what_it_cannot_mend(given, complaint, monkeypatch):
    skip_inductor(monkeypatch)
    options = {"policy": "bitwise"}
    model, ids = built("full", num_hidden_layers=1), torch.randint(3, 290, (1, 9))
    model = torch.compile(model, backend="fxprecision", options=options)
    with pytest.warns(PrecisionWarning, match=f"{complaint}.*fxprecision.apply"):
        model(ids, **{given: torch.ones_like(ids)})
    model(ids, position_ids=torch.arange(9)[None], use_cache=False)


def test_continuous_batching_gives_a_trainers_log_probs(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model, prompts = bound("full"), [torch.randint(3, 290, (n,)).tolist() for n in (5, 19)]
    config = transformers.GenerationConfig(
        max_new_tokens=8, do_sample=True, top_k=0, eos_token_id=-1
    )
    batching = transformers.ContinuousBatchingConfig(
        return_logprobs=True, num_blocks=8, max_batch_tokens=32
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        outputs = model.generate_batch(prompts, config, batching, progress_bar=False)
    assert len(outputs) == 2
    for out in outputs.values():
        ids = torch.tensor(out.prompt_ids + out.generated_tokens)
        want = model(ids[None, :-1]).logits[0, -8:].log_softmax(-1).gather(1, ids[-8:, None])
        assert out.logprobs == want[:, 0].tolist()


def test_a_model_that_slides_only_in_its_cache():
    model, ids = bound("moshi", sliding_window=20, ffn_dim=96), torch.randint(3, 290, (1, 30))
    cache, decoded = transformers.DynamicCache(config=model.config), []
    for part in ids.split([22, 4, 1, 1, 1, 1], 1):
        decoded.append(model(part, cache=cache).logits)
    assert torch.equal(torch.cat(decoded, 1), model(ids, use_cache=False).logits)


def test_a_sparse_attention_warns_of_packed_rows_at_its_real_size():
    from tests.support import zoo

    model, inputs = zoo.build("deepseek_v32", index_topk=2048)
    fxprecision.apply(model, policy="bitwise")
    with pytest.warns(PrecisionWarning, match="at packed rows: .* reach the next"):
        model(**inputs, position_ids=torch.arange(12)[None] % 6, use_cache=False)


def test_drafts_beyond_the_window():
    model, ids = bound("some sliding"), torch.randint(3, 290, (1, 5)).repeat(1, 4)
    want = model.generate(ids, max_new_tokens=12, do_sample=False)
    drafted = model.generate(ids, max_new_tokens=12, do_sample=False, prompt_lookup_num_tokens=3)
    assert torch.equal(drafted, want)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", ["full", "all sliding"])
def test_packed_rows_train_without_a_tensor_of_tokens_by_tokens(kind):
    model, rows = bound(kind, num_hidden_layers=1), torch.randint(3, 290, (3, 400))
    packed = {"input_ids": rows.view(1, -1), "position_ids": torch.arange(1200)[None] % 400}
    weight = model.model.layers[0].self_attn.k_proj.weight
    with torch.enable_grad():
        with Largest() as largest:
            got = model(**packed).logits.view(3, 400, -1)
            (grad,) = torch.autograd.grad(got.square().sum(), weight)
        want = model(rows).logits
        assert error(grad, torch.autograd.grad(want.square().sum(), weight)[0]) < 1e-2
    assert torch.equal(got, want)
    assert largest.size <= got.numel()


@pytest.mark.parametrize(("kind", "ours"), [("full", "sdpa"), ("some sliding", "eager")])
def test_our_attention_takes_the_place_of_flash_attention(kind, ours):
    model, ids = built(kind), torch.randint(3, 290, (1, 30))
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(IndexError):
        fxprecision.apply(model, (ids + 300,), policy="bitwise")
    assert model.config._attn_implementation == "flash_attention_2"
    with fxprecision.apply(model, policy="bitwise") as handle:
        assert f"{ours} attention runs in the place of flash_attention_2" in str(handle.report)
        assert handle.report.body.tried and not handle.report.body.findings
        ends = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 13, 30]))
        places = torch.cat([torch.arange(13), torch.arange(17)])[None]
        assert model.config._attn_implementation == ours
        got = model(ids, position_ids=places, **ends).logits
        assert torch.equal(got[:, 13:], model(ids[:, 13:]).logits)
        other = torch.cat([ids[:, :13].flip(1), ids[:, 13:]], 1)
        assert torch.equal(*(model(each, **ends).logits[:, 13:] for each in (ids, other)))
    assert model.config._attn_implementation == "flash_attention_2"


def test_flash_attention_stays_where_our_masks_cannot_stand_in_and_under_another_policy():
    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("flash of a test", sdpa)
    model = built("full")
    model.config._attn_implementation = "flash of a test"
    first = fxprecision.apply(model, policy="bitwise")
    second = fxprecision.apply(model, policy="bitwise")
    first.remove()
    assert model.config._attn_implementation == "sdpa"
    fxprecision.apply(model, policy="accurate")
    assert model.config._attn_implementation == "flash of a test"
    second.remove()
    model.config.is_causal = False
    with pytest.warns(PrecisionWarning):
        fxprecision.apply(model, policy="bitwise")
    assert model.config._attn_implementation == "flash of a test"
