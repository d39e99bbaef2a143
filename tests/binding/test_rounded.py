"""What loading or a cast has rounded comes back, and what was changed since stays."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fxprecision
from tests.support.helpers import BF16, FP16, FP32

transformers = pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("error::fxprecision.PrecisionWarning")
load = transformers.AutoModelForCausalLM.from_pretrained


def gate(model):
    return model.model.layers[1].mlp.gate


@pytest.fixture
def saved(tmp_path):
    """A bf16 model whose router and selection bias are in fp32, and its folder."""
    config = transformers.AutoConfig.for_model(
        "glm4_moe", vocab_size=300, hidden_size=64, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, head_dim=32, n_routed_experts=16,
        num_experts_per_tok=4, moe_intermediate_size=32,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    gate(model).weight.data = torch.randn(16, 64) / 8
    gate(model).e_score_correction_bias = 7 + torch.randn(16) * 0.02
    model.save_pretrained(tmp_path / "model")
    return model, tmp_path / "model"


def values(model):
    own = gate(model)
    return own.weight, own.e_score_correction_bias, model.model.rotary_emb.inv_freq


def same(ours, theirs):
    return [a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize("form", ["safetensors", "shards", "bin"])
@pytest.mark.parametrize("casts", [[BF16], [FP16], [BF16, FP32]], ids=str)
def test_they_come_back_until_the_policy_is_removed(saved, form, casts):
    original, folder = saved
    if form != "safetensors":
        original.save_pretrained(folder, max_shard_size="50KB")
        (folder / "model.safetensors").unlink(missing_ok=True)
    if form == "bin":
        for path in folder.glob("model*"):
            path.unlink()
        torch.save(original.state_dict(), folder / "pytorch_model.bin")
    model = load(folder, dtype=casts[0])
    for dtype in casts:
        model.to(dtype)
    before = [each.clone() for each in values(model)]
    with fxprecision.apply(model, policy="bitwise") as handle:
        assert all(same(values(model), values(original)))
        assert "restored in float32 from the checkpoint" in str(handle.report)
        fxprecision.verify(model)
    assert all(same(values(model), before))


def test_a_later_cast_spares_them_and_accurate_leaves_the_body_alone(saved):
    model = load(saved[1], dtype=BF16).to(BF16)
    fxprecision.apply(model)
    assert same(values(model), values(saved[0])) == [True, True, False]
    fxprecision.apply(model, policy="bitwise")
    fxprecision.apply(saved[0], policy="bitwise")
    ids = torch.randint(300, (1, 50))
    assert torch.equal(model.bfloat16()(ids).logits, saved[0](ids).logits)


def test_values_that_were_changed_since_are_kept(saved):
    model = load(saved[1], dtype=BF16).to(BF16)
    for each in values(model):
        each.data.view(-1)[3] *= 2
    before = [each.clone() for each in values(model)]
    with pytest.warns(fxprecision.PrecisionWarning, match="already been rounded"):
        fxprecision.apply(model, policy="bitwise")
    assert all(same(values(model), before))


def test_a_bias_that_cannot_be_restored_is_an_error_unless_the_rule_accepts_it(saved):
    model = load(saved[1], dtype=BF16).to(BF16)
    shutil.rmtree(saved[1])
    with pytest.raises(fxprecision.PolicyError, match=r"no checkpoint .* bias_dtype: bfloat16"):
        fxprecision.apply(model, policy="bitwise")
    assert {each.dtype for each in values(model)} == {BF16}
    fxprecision.apply(model, policy={"rules": [{"role": "router", "bias_dtype": "bfloat16"}]})


def test_a_checkpoint_that_is_all_in_fp32_was_rounded_on_purpose(saved):
    saved[0].float().save_pretrained(saved[1])
    model = load(saved[1], dtype=BF16).to(BF16)
    fxprecision.apply(model)
    assert gate(model).weight.dtype == BF16


def test_the_backend_alone_points_to_apply(saved, aten_graphs):
    model = load(saved[1], dtype=BF16)
    gate(model).weight.data = gate(model).weight.bfloat16()
    model.compile(backend="fxprecision")
    with pytest.warns(fxprecision.PrecisionWarning, match=r"gate\.weight is float32 .*apply"):
        model(torch.tensor([[3, 4]]), use_cache=False)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("by_layer", [True, False])
def test_under_fsdp2_the_shards_count_and_not_their_copies(saved, one_rank, by_layer, monkeypatch):
    def sharded(dtype):
        model = load(saved[1], dtype=dtype).to(dtype)
        for unit in (*(model.model.layers if by_layer else ()), model):
            fully_shard(unit, mesh=one_rank, mp_policy=MixedPrecisionPolicy(BF16))
        return model

    masters = sharded(FP32)
    assert "restored" not in str(fxprecision.apply(masters).report)
    assert torch.equal(gate(masters).weight.full_tensor(), gate(saved[0]).weight)
    in_bf16 = {"rules": [{"role": "router", "weight_dtype": "bfloat16"}]}
    with pytest.raises(fxprecision.PolicyError, match="convert it before sharding"):
        fxprecision.apply(masters, policy=in_bf16, convert_weights=True)
    with pytest.raises(fxprecision.PolicyError, match="call apply before sharding"):
        fxprecision.apply(sharded(BF16))
    monkeypatch.setenv("FXPRECISION_MIXED_PRECISION", "1")
    fxprecision.apply(halves := sharded(BF16))
    assert same(values(halves)[1:2], values(saved[0])[1:2]) and gate(halves).weight.dtype == BF16
