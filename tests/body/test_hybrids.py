"""Models with recurrent layers under `bitwise`, at weights at which the state matters."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch

import fxprecision
from fxprecision.body import recurrent
from fxprecision.errors import PrecisionWarning
from fxprecision.kernels import dispatch
from tests.support.body_graphs import checked_backend
from tests.support.helpers import BF16, FP32, error, python, slow

transformers = pytest.importorskip("transformers", minversion="5.27")
from tests.support import hybrids  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*is not invariant")

EACH_KIND = ["qwen3_5_moe_text", "bailing_hybrid", "nemotron_h", "jamba", "minimax"]
OTHERS = "qwen3_next lara_mini bamba falcon_h1 granitemoehybrid zamba2 olmo_hybrid lfm2 kimi_linear"
HYBRIDS = [*EACH_KIND, *map(slow, OTHERS.split())]
WITHOUT_ATTENTION = ["mamba2", slow("mamba"), slow("falcon_mamba")]


def bound(name, dtype=BF16, **options):
    model = hybrids.build(name, dtype, **options)
    fxprecision.apply(model, policy="bitwise")
    return model


def tokens(*shape):
    return torch.randint(3, 256, shape, generator=torch.Generator().manual_seed(2))


def in_steps(model, ids, sizes, mask=None):
    cache, logits, end = None, [], 0
    for part in ids.split(sizes, 1):
        end += part.shape[1]
        seen = {} if mask is None else {"attention_mask": mask[:, :end]}
        out = model(part, cache=cache, use_cache=True, **seen)
        cache, logits = out.cache, [*logits, out.logits]
    return torch.cat(logits, 1)


@pytest.mark.parametrize("name", HYBRIDS + WITHOUT_ATTENTION)
def test_generate_has_the_logits_of_a_training_pass_only_once_it_is_bound(name):
    model, ids = hybrids.build(name, FP32), tokens(2, 70)
    mask = (torch.arange(70) >= torch.tensor([[0], [9]])).long()

    def agrees():
        out = model.eval().generate(
            ids, attention_mask=mask, max_new_tokens=5, min_new_tokens=5, output_logits=True,
            return_dict_in_generate=True,
        )  # fmt: skip
        trained = model.train()(out.sequences[1:, 9:-1], use_cache=False).logits[0, -5:]
        return torch.equal(trained, torch.stack(out.logits, 1)[1])

    with fxprecision.apply(model.eval(), policy="bitwise") as handle:
        assert handle.report.body.tried and agrees()
        assert handle.report.body.calls["scan"] or name == "lfm2"  # which only convolves
    assert not agrees()


@pytest.mark.parametrize("name", [*HYBRIDS, slow("qwen4_exp_text")])
@torch.no_grad()
def test_padding_between_turns_changes_no_bit_in_any_split(name):
    model, ids = bound(name), tokens(2, 30)
    mask = torch.ones_like(ids)
    mask[0, [0, 1, 2, 9, 10, 14, 20]] = 0
    want = model(ids[:1, mask[0] == 1], use_cache=False).logits[0]
    model.get_input_embeddings().register_forward_hook(
        lambda _, given, out: out.where(given[0][..., None] != 0, torch.nan)
    )
    for sizes in ([30], [2, 9, 3, 1, 1, 5, 1, 8]):
        assert torch.equal(in_steps(model, ids * mask, sizes, mask)[0, mask[0] == 1], want)


@pytest.mark.parametrize("name", [*HYBRIDS, slow("inkling2_text")])
def test_a_packed_row_keeps_its_sequences_apart_in_a_checkpoint_too(name):
    model, ids, lengths = bound(name, FP32).train(), tokens(1, 30), [2, 17, 11]
    weights = [p for path, p in model.named_parameters() if ".layers.0." in path]

    def with_gradients(logits):
        grads = torch.autograd.grad(logits.square().sum(), weights, materialize_grads=True)
        return logits, torch.cat([grad.flatten() for grad in grads])

    alone = [model(part, use_cache=False).logits for part in ids.split(lengths, 1)]
    want = with_gradients(torch.cat(alone, 1))
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    model.gradient_checkpointing_enable()
    got = with_gradients(model(ids, position_ids=positions, use_cache=False).logits)
    assert torch.equal(got[0], want[0]) and error(got[1], want[1]) < 1e-5
    sequence = (positions == 0).cumsum(1)
    mask = (sequence == sequence.T).tril()[None, None].log()  # as biases
    assert torch.equal(model(ids, mask, positions, use_cache=False).logits, want[0])


@torch.no_grad()
def test_a_model_without_positions_is_packed_by_the_kernels_own_argument():
    model, ids = bound("mamba2"), tokens(1, 20)
    got = model(ids, seq_idx=(torch.arange(20)[None] >= 8).int(), use_cache=False).logits
    assert torch.equal(got[:, 8:], model(ids[:, 8:]).logits)


@pytest.mark.parametrize("name", HYBRIDS + WITHOUT_ATTENTION)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_values_and_gradients_are_the_models_own_within_its_error(name, dtype):
    model, ids = hybrids.build(name, dtype), tokens(2, 80)
    exact = copy.deepcopy(model).double()
    layer = next(path for path, m in model.named_modules() if hybrids.is_recurrent(m))

    def results(model):
        mixer, seen = model.get_submodule(layer), []
        hook = mixer.register_forward_hook(lambda _, __, out: seen.append(out))
        model(ids, use_cache=False)
        hook.remove()
        out = seen[0][0] if isinstance(seen[0], tuple) else seen[0]
        grads = torch.autograd.grad(out.double().square().sum(), list(mixer.parameters()))
        return out, torch.cat([grad.flatten() for grad in grads])

    theirs = results(model)
    exact.set_experts_implementation("eager")
    fxprecision.apply(model, policy="bitwise")
    with (
        pytest.warns(PrecisionWarning, match="float64"),
        fxprecision.apply(exact, policy="bitwise"),
    ):
        wanted = results(exact)  # the model's own scan would be in fp32
    for ours, own, want in zip(results(model), theirs, wanted, strict=True):
        assert dtype == BF16 or error(own, want) < 1e-5  # so we mean what it means
        assert error(ours, want) < 1.1 * error(own, want)


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", slow("nemotron_h")])
def test_4096_tokens_in_uneven_chunks_have_the_logits_of_one_training_pass(name):
    model, ids = bound(name), tokens(1, 4096)
    with torch.no_grad():
        got = in_steps(model, ids, [1000, 63, 1, 2049, 130, 850, 1, 1, 1])
    saved = []
    for length in (1024, 4096):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=sizes: s.append(t.numel()), id):
            trained = model.train()(ids[:, :length], use_cache=False).logits
        saved.append(sum(sizes))
    assert torch.equal(got, trained) and saved[1] <= 4 * saved[0]


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "nemotron_h", slow("jamba")])
def test_a_static_cache_beams_and_drafts_give_the_same_logits(name):
    model, ids = bound(name), tokens(1, 6).repeat(1, 3)
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    want = torch.stack(model.generate(ids, **options).logits)
    for more in ({"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}):
        assert torch.equal(torch.stack(model.generate(ids, **options, **more).logits), want)
    beams = [model.generate(ids, num_beams=2, max_new_tokens=4, use_cache=c) for c in (True, False)]
    assert torch.equal(*beams)


def agrees_when_compiled(model, backend):
    ids, mask = tokens(2, 20), (torch.arange(20) // 4 != torch.tensor([[0], [2]])).long()
    weight = next(next(filter(hybrids.is_recurrent, model.modules())).parameters())
    compiled = torch.compile(model, backend=backend)
    got, want = (run(ids, mask, use_cache=False).logits[mask == 1] for run in (compiled, model))
    assert error(*(torch.autograd.grad(x.square().sum(), weight)[0] for x in (got, want))) < 2e-2
    if backend == "fxprecision":
        with torch.no_grad():
            assert torch.equal(in_steps(compiled, ids, [18, 1, 1], mask)[mask == 1], want)
    return torch.equal(got, want)


@pytest.mark.parametrize("name", [*EACH_KIND[:1], *map(slow, EACH_KIND[1:])])
def test_compiled_code_leaves_no_call_to_torch(name):
    with checked_backend("aot_eager") as backend:
        assert agrees_when_compiled(bound(name), backend)


@pytest.mark.parametrize("name", map(slow, EACH_KIND))
def test_fused_code_has_the_bits_and_gradients_of_eager_code(name):
    assert agrees_when_compiled(bound(name), "fxprecision")


def test_an_installed_kernel_never_runs_in_a_bound_model_and_still_runs_in_another(monkeypatch):
    model, other = bound("nemotron_h").train(), hybrids.build("nemotron_h").train()
    file, called = sys.modules[type(other).__module__], []
    for name in ("mamba2_chunk_scan", "causal_conv1d_fn"):

        def kernel(*args, own=getattr(file, name), **kwargs):  # noqa: B008
            called.append(own)
            return own(*args, **kwargs)

        monkeypatch.setattr(file, name, kernel)
    model(tokens(1, 9))
    assert not called
    other(tokens(1, 9))
    assert len(set(called)) == 2


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "nemotron_h", slow("jamba"), slow("minimax")])
@torch.no_grad()
def test_tritons_chunks_keep_the_bits_through_a_real_cache(name, triton_device, monkeypatch):
    """Only the scan runs on Triton here, since the interpreter is slow."""
    few = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    few = {"qwen3_5_moe_text": few, "nemotron_h": {"mamba_num_heads": 1, "n_groups": 1}}
    model, ids = (
        bound(name, **few.get(name, {})).to(triton_device),
        tokens(1, 140).to(triton_device),
    )
    plain, own = model(ids, use_cache=False).logits, recurrent._scan

    def on_triton(body, *args):
        with mock.patch.object(body, "kernel", "triton"):
            return own(body, *args)

    monkeypatch.setattr(recurrent, "_scan", on_triton)
    mask = (torch.arange(140, device=triton_device) // 3 != 2).long()[None]
    with dispatch.observed() as served:
        got = in_steps(model, ids, [50, 15, 1, 1, 1, 61, 1, 1, 1, 8], mask)[mask == 1]
    assert torch.equal(got, model(ids[mask == 1][None], use_cache=False).logits[0])
    assert "Triton" in {call.kernel for call in served} and error(got[:6], plain[0, :6]) < 2e-2


@torch.no_grad()
def test_a_layer_that_the_rule_leaves_out_is_the_models_own():
    model, ids = hybrids.build("qwen3_5_moe_text", FP32), tokens(1, 9)
    mask, want = torch.ones(1, 1, 9, 9).tril().log(), model(ids).logits
    rule = {"role": "body", "batch_invariant": True, "ignore": ["*.linear_attn"]}
    fxprecision.apply(model, policy={"version": 1, "rules": [rule]})
    assert error(model(ids, mask).logits, want) < 1e-5


@torch.no_grad()
def test_an_exported_hybrid_has_the_same_bits():
    model, ids = bound("nemotron_h"), tokens(1, 9)
    program = torch.export.export(model, (ids,), {"use_cache": False}).module()
    assert torch.equal(program(ids, use_cache=False).logits, model(ids).logits)


def test_a_pickled_hybrid_has_its_bits_in_a_new_process(tmp_path):
    model, ids = bound("minimax"), tokens(1, 20)
    torch.save((model, ids, model(ids).logits), tmp_path / "model.pt")
    code = "model, ids, want = torch.load('model.pt', weights_only=False)"
    python("-c", f"import torch; {code}; assert torch.equal(model(ids).logits, want)", cwd=tmp_path)


def test_a_recurrent_layer_that_we_do_not_know_is_named():
    with pytest.warns(PrecisionWarning, match="mamba is not invariant"):
        bound("zamba", FP32, num_hidden_layers=4, attn_layer_period=2, attn_layer_offset=0)


@torch.no_grad()
def test_a_convolution_that_we_do_not_know_warns_of_padding_between_turns():
    model, ids = bound("zaya"), tokens(1, 12)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PrecisionWarning)
        model(ids, (torch.arange(12)[None] > 3).long())
    with pytest.warns(PrecisionWarning, match="padding between turns: the model counts it"):
        model(ids, (torch.arange(12)[None] != 3).long())
