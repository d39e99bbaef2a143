"""Real architectures under `bitwise`. The default run takes one of each kind; `make zoo` all."""

import dataclasses
import warnings

import pytest
import torch

import fxprecision
from fxprecision.errors import CoverageError, PrecisionWarning
from tests.support.body_graphs import checked_backend
from tests.support.helpers import BF16, FP16, FP32, error, slow

transformers = pytest.importorskip("transformers", minversion="5.27")
from tests.integration.test_zoo import some  # noqa: E402
from tests.support import hybrids, zoo  # noqa: E402
from tests.support.zoo_table import NOT_INVARIANT  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*is not invariant")

PADDING, LENGTH, NEW = (7, 0, 61), 150, 48
_WIDER = {
    **dict.fromkeys(("d_model", "n_embd"), 512),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), 256),
    **dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size"), 40),
    "initializer_range": 0.08,
}
_ONE_OF_EACH_LAYER = (
    "granitemoe",  # plain attention and grouped experts
    "gpt_oss",  # sinks, and a sliding window
    "deepseek_v2",  # latent attention
    "deepseek_v32",  # sparse attention
    "llama4_text",  # chunked attention, and experts by bmm
    "jetmoe",  # experts within attention
    "zaya",  # a convolution over tokens
    "gpt2",  # absolute positions, and layer norm
    "t5",  # an encoder, and cross-attention
    "minimax",  # linear attention
    "qwen3_next",  # a recurrent layer
)
_REASONS = {"mixes tokens": "decoding and prefill give other bits"}


def wide(name, hidden_size=512, **options):
    """Wide and long enough for plain bf16 to differ, and with windows that slide."""
    config = zoo._config(name, {}).get_text_config()
    fields = {field.name for field in dataclasses.fields(config)}
    wanted = _WIDER | {"hidden_size": hidden_size}
    sizes = {key: n for key, n in wanted.items() if key in fields and getattr(config, key)}
    if name in ("muse_spark", "glm4v_moe", "glm5_next"):  # other sizes hang on it
        del sizes["hidden_size"]
    return hybrids.let_the_state_matter(zoo.build(name, **sizes | options)[0])


def prompts():
    ids = torch.randint(3, 256, (len(PADDING), LENGTH), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(LENGTH) >= torch.tensor(PADDING)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def generated(model, new=NEW, **options):
    out = model.generate(
        **prompts(), max_new_tokens=new, min_new_tokens=new, do_sample=False, output_logits=True,
        return_dict_in_generate=True, decoder_start_token_id=0, **options,
    )  # fmt: skip
    return out.sequences, torch.stack(out.logits, 1)


def identical_share(model, new=NEW, **options):
    """Of the tokens of a left-padded `generate`, against a lone pass with gradients on."""
    (sequences, logits), same = generated(model, new, **options), []
    for row, padding in enumerate(PADDING):
        inputs = {"input_ids": sequences[row, None, padding:-1]}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": prompts()["input_ids"][row, None, padding:]}
            inputs["decoder_input_ids"] = sequences[row, None, :-1]
        alone = model(**inputs, use_cache=False).logits[0, -new:]
        same.append((alone.float() == logits[row]).all(-1))
    return float(torch.stack(same).float().mean())


@pytest.mark.parametrize(
    "name",
    some(_ONE_OF_EACH_LAYER),
)
def test_generate_and_a_lone_pass_agree_or_a_warning_says_why(name):
    model = wide(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        handle = fxprecision.apply(model, policy="bitwise")
    said = [str(each.message) for each in caught if "is not invariant" in str(each.message)]
    assert len(said) == len(handle.report.body.findings)
    if name in NOT_INVARIANT:
        assert said and all(_REASONS.get(why := NOT_INVARIANT[name], why) in s for s in said)
        with pytest.raises(CoverageError, match="is not invariant"):
            fxprecision.verify(model)
        return
    assert identical_share(model) == 1
    with fxprecision.watch(model) as watched:
        generated(model, 2)
    assert watched.report.body.calls["matmul"]
    handle.remove()
    if identical_share(model) == 1:
        pytest.skip("plain bf16 agrees too on this processor, so the test shows nothing")


@pytest.mark.parametrize(
    "name", [p for p in some(("llama4_text", "gpt_oss")) if p.values[0] not in NOT_INVARIANT]
)
@torch.no_grad()
def test_a_bound_model_compiles_with_no_call_left_to_torch(name):
    model, inputs = zoo.build(name)
    fxprecision.apply(model, policy="bitwise")
    with checked_backend("eager") as backend:
        got = torch.compile(model, backend=backend)(**inputs, use_cache=False).logits
    assert torch.equal(got, model(**inputs, use_cache=False).logits)


@pytest.mark.parametrize("dtype", [FP32, slow(FP16)])
def test_compiled_experts_in_other_dtypes(dtype):
    model, inputs = zoo.build("mixtral", num_hidden_layers=1)
    fxprecision.apply(model.to(dtype), policy="bitwise")
    weight, found = model.model.layers[0].mlp.experts.down_proj, []
    for run in (model, torch.compile(model, backend="aot_eager")):
        logits = run(**inputs, use_cache=False).logits
        found.append((logits, *torch.autograd.grad(logits.square().sum(), weight)))
    assert torch.equal(found[0][0], found[1][0])
    assert error(found[1][1], found[0][1]) < 1e-3


def test_positions_that_are_counted_in_floats_are_no_finding():
    model = wide("opt", hidden_size=64)
    fxprecision.apply(model, policy="bitwise")
    assert identical_share(model, 2) == 1


@pytest.mark.parametrize("name", ["rwkv", slow("cpmant")])
def test_a_model_that_only_generate_can_decode_is_tried_too(name):
    config = zoo._config(name, {"dim_ff": 64, "dim_head": 16})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    with pytest.warns(PrecisionWarning, match="is not invariant"):
        fxprecision.apply(model, policy="bitwise")


@pytest.mark.parametrize("dtype", [FP32, slow(FP16)])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_other_dtypes_where_no_rounding_hides_a_difference(dtype, attention):
    model = wide("mixtral", hidden_size=128, sliding_window=40).to(dtype)
    model.set_attn_implementation(attention)
    fxprecision.apply(model, policy="bitwise")
    assert identical_share(model, 4) == 1


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoe"])
def test_caches_chunked_prefill_and_threads_agree(name):
    model, threads = wide(name, hidden_size=256), torch.get_num_threads()
    fxprecision.apply(model, policy="bitwise")
    try:
        torch.set_num_threads(1)
        want = generated(model, 4)[1]
        torch.set_num_threads(2)
        assert torch.equal(generated(model, 4)[1], want)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(generated(model, 4, cache_implementation="static")[1], want)
    assert torch.equal(generated(model, 4, prefill_chunk_size=64)[1], want)
    with torch.inference_mode():
        assert torch.equal(generated(model, 4)[1], want)


@torch.no_grad()
def test_padding_and_packing_need_no_position_ids():
    model, (first, second) = wide("qwen3_moe", hidden_size=128), torch.randint(3, 256, (2, 1, 40))
    fxprecision.apply(model, policy="bitwise")
    want, both = model(second).logits, torch.cat([first, second, first], 1)
    mask = (torch.arange(120) // 40 == 1).long()[None]
    assert torch.equal(model(both, mask).logits[:, 40:80], want)
    packed = model(both, position_ids=torch.arange(120)[None] % 40, use_cache=False)
    assert torch.equal(packed.logits[:, 40:80], want)


@pytest.mark.parametrize("name", ["zaya", slow("deepseek_v32")])
@torch.no_grad()
def test_a_model_that_mixes_packed_sequences_warns_once_it_is_given_some(name):
    (model, inputs), positions = zoo.build(name), torch.arange(12)[None]
    fxprecision.apply(model, policy="bitwise")
    model(**inputs, position_ids=positions)
    with pytest.warns(PrecisionWarning, match="at packed rows: .* reach the next, at .* in model"):
        model(**inputs, position_ids=positions % 6, use_cache=False)


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_a_decoding_loop_of_ones_own_needs_no_position_ids(keyword):
    model, (ids, mask) = wide("llama", hidden_size=128), prompts().values()
    fxprecision.apply(model, policy="bitwise")
    cache = {keyword: transformers.DynamicCache()}
    model(ids[:, :-3], mask[:, :-3], **cache)
    got = [model(ids[:, [end - 1]], mask[:, :end], **cache).logits for end in range(148, 151)]
    assert torch.equal(torch.cat(got, 1)[2], model(ids[2:, PADDING[2] :]).logits[0, -3:])


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@torch.no_grad()
def test_a_rotary_embedding_warns_once_it_follows_the_batch(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
        rope["original_max_position_embeddings"] = 64
    model = zoo.build("llama", max_position_embeddings=64, rope_parameters=rope)[0]
    with pytest.warns(PrecisionWarning, match="only in sequences of up to 64 tokens"):
        fxprecision.apply(model, policy="bitwise")
    ids = torch.randint(256, (1, 65))
    short = model(ids[:, :64]).logits
    with pytest.warns(PrecisionWarning, match="rotary_emb is not invariant.*beyond 64 tokens"):
        assert not torch.equal(model(ids).logits[:, :64], short)


@torch.no_grad()
def test_grouped_experts_and_experts_by_bmm_agree():
    model, ids = wide("mixtral", hidden_size=128), torch.randint(3, 256, (1, 20))
    fxprecision.apply(model, policy="bitwise")
    want = model(ids).logits
    model.set_experts_implementation("batched_mm")
    assert torch.equal(model(ids).logits, want)
    model.set_experts_implementation("eager")  # it adds the experts up otherwise, but consistently
    assert identical_share(model, 4) == 1


@pytest.mark.parametrize("name", ["gemma2", "phi"])
def test_every_way_to_a_log_prob_gives_the_same_bits(name):
    model, ids = wide(name, hidden_size=128), torch.randint(3, 256, (2, 30))
    fxprecision.apply(model, policy="bitwise")
    out, head = model(ids, output_hidden_states=True), model.lm_head
    cap = getattr(model.config, "final_logit_softcapping", None)
    for temperature in (1.0, 0.7, torch.full((2, 30), 0.7)):
        each = temperature[..., None] if torch.is_tensor(temperature) else temperature
        want = (out.logits / each).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
        got = fxprecision.log_probs(
            out.hidden_states[-1], head.weight, ids, bias=head.bias, softcap=cap,
            temperature=temperature, batch_invariant=True,
        )  # fmt: skip
        assert torch.equal(got, want)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_values_and_gradients_are_as_near_to_float64_as_without_the_body(dtype):
    model, ids = (
        zoo.build("llama", initializer_range=0.1)[0].to(dtype),
        torch.randint(256, (4, 100)),
    )

    def results():
        logits = model(ids).logits
        grads = torch.autograd.grad(logits.logsumexp(-1).mean(), list(model.parameters()))
        return logits, torch.cat([grad.flatten() for grad in grads])

    found = []
    for policy in ("bitwise", "accurate"):
        with fxprecision.apply(model, policy=policy):
            found.append(results())
    model.double()
    for ours, theirs, want in zip(*found, results(), strict=True):
        assert error(ours, want) < 1.1 * error(theirs, want)
