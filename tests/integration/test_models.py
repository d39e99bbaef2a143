"""The production presets, adapters, generation and checkpoints, on transformers' own models."""

import copy

import pytest
import torch

import fxprecision
from tests.support.helpers import BF16, BOUND, FP16, FP32, compiled, error, exact, head, padded

transformers = pytest.importorskip("transformers", minversion="5.27")
from tests.support import zoo  # noqa: E402

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "preset", "fp32_gate"),
    [
        ("glm4_moe", "glm-4.5", True),
        ("glm4v_moe", "glm-4.5", False),
        ("nemotron_h", "nemotron-h", True),
    ],
)
@torch.no_grad()
def test_router_presets(aten_graphs, op_calls, name, preset, fp32_gate):
    model, inputs = zoo.build(name)
    gate = model.get_submodule(zoo.truth(model)["router"][0].removesuffix(".weight"))
    if fp32_gate:
        gate.weight.data = torch.randn(gate.weight.shape) / 8
    seen = []
    gate.register_forward_hook(lambda _, args, out: seen.append((args[0].flatten(0, -2), *out)))
    compiled(model, policy=preset)(**inputs)
    (x, logits, _, ids), (call,) = seen[0], op_calls
    want = exact(x, gate.weight.bfloat16() if preset == "nemotron-h" else gate.weight)
    assert error(logits, want) < BOUND
    assert torch.equal(ids, (want.sigmoid() + gate.e_score_correction_bias).topk(2).indices)
    assert (call.x.dtype, call.weight.data_ptr()) == (BF16, gate.weight.data_ptr())  # no upcast


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@torch.no_grad()
def test_the_fp32_head_switch(aten_graphs, op_calls, dtype):
    model, inputs = zoo.build("nemotron_h", layers_block_type=["attention"], num_hidden_layers=1)
    weight = model.to(dtype).lm_head.weight
    on, off = (
        compiled(model, policy=p)(**inputs).logits.flatten(0, 1)
        for p in ("fp32-lm-head", "native-lm-head")
    )
    assert error(on, exact(op_calls[0].x, weight)) < BOUND
    assert torch.equal(off, on.to(dtype).float())
    for graph in aten_graphs:  # the model's trailing .float() is gone
        outputs = graph.output_node().all_input_nodes
        assert any("fxprecision.linear" in str(node.target) for node in outputs)


@pytest.mark.parametrize("route", ["compiled", "applied"])
@torch.no_grad()
def test_a_lora_head(aten_graphs, route):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["lm_head"])
    model, x = peft.get_peft_model(head(padded([[20], [20]])), config), padded([[1]], repeat=4)
    layer = model.base_model.model.lm_head
    layer.lora_A.default.weight.copy_(padded([[1], [0]]))
    layer.lora_B.default.weight.copy_(torch.tensor([[0.01, 0], [0, 0]]))
    assert [s.module for s in fxprecision.explain(model, (x,)).sites] == [
        "base_model.model.lm_head"
    ]
    if route == "applied":
        fxprecision.apply(model, (x,))
    logits = (model if route == "applied" else compiled(model))(x)
    assert logits[0].tolist() == pytest.approx([20.01, 20], abs=1e-5)


def test_lora_everywhere_adds_no_site():
    peft = pytest.importorskip("peft")
    model, _ = zoo.build("gpt_oss")
    model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["lm_head", "q_proj"]))
    sites = fxprecision.apply(model).report.sites
    assert [site.role for site in sites] == ["router", "router", "lm_head"]
    assert sites[-1].weight.endswith("lm_head.base_layer.weight")


def test_generate_and_forward_share_the_policy_and_saving_works(op_calls, tmp_path):
    model, inputs = zoo.build("granitemoe", tie_word_embeddings=True)
    keys = list(model.state_dict())
    fxprecision.apply(model)
    for run in (
        lambda: model.generate(**inputs, max_new_tokens=1),
        lambda: model(**inputs),
        lambda: copy.deepcopy(model)(**inputs),
    ):
        op_calls.clear()
        run()
        assert [call.spec.role for call in op_calls] == ["router", "router", "lm_head"]
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert list(loaded.state_dict()) == keys
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded(**inputs).logits.dtype == BF16


@pytest.mark.parametrize("checkpointed", [False, True])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_step_that_returns_only_the_loss_stores_no_logits(aten_graphs, op_calls, checkpointed):
    model, inputs = zoo.build("granitemoe", num_hidden_layers=1)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    ids = inputs["input_ids"]
    loss = compiled(
        lambda: model(input_ids=ids, labels=ids, use_cache=False).loss, fullgraph=True
    )()
    assert [call.tail for call in op_calls[:2]] == ["route", "stats"]
    assert not any("fxprecision.linear" in str(node.target) for node in aten_graphs[0].nodes)
    logits = exact(op_calls[1].x, model.lm_head.weight) / 8  # of the 22 tokens with a label
    want = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten())
    assert error(loss, want) < BOUND
    loss.backward()
    assert all(p.grad.dtype == p.dtype and p.grad.any() for p in model.parameters())


def pretrained(name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=BF16), tokenizer
    except OSError as problem:
        pytest.skip(f"cannot download {name}: {problem}")


@torch.no_grad()
def test_a_real_dense_model_generates_sensible_text(op_calls):
    model, tokenizer = pretrained(SMALL)
    fxprecision.apply(model)
    out = model.generate(
        **tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=3
    )
    assert "Paris" in tokenizer.decode(out[0])
    assert error(op_calls[-1].result, exact(op_calls[-1].x, model.lm_head.weight)) < BOUND


@pytest.mark.slow
@torch.no_grad()
def test_the_first_layer_of_granite_compiled():
    from benchmarks import real_model
    from fxprecision.audit import loading

    model, tokenizer = pretrained(real_model.GRANITE)
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:1], 1
    ids = tokenizer(loading.SAMPLE.read_text(), return_tensors="pt").input_ids[:, :128]
    model.compile(backend="fxprecision")
    errors = real_model.site_errors(model, ids)
    assert (errors["sites"], errors["wrong expert sets"]) == (2, 0)
    assert errors["mean log-prob error"] < 5e-5
    assert model(input_ids=ids, use_cache=False).logits.dtype == FP32


@pytest.mark.slow
@torch.no_grad()
def test_granites_real_sites_run_on_the_generated_kernels(triton_device):
    from benchmarks import real_model
    from fxprecision.kernels import dispatch

    name = real_model.GRANITE
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=BF16, num_hidden_layers=2)
    ids = transformers.AutoTokenizer.from_pretrained(name)("The tide came in", return_tensors="pt")
    model.to(triton_device).compile(backend="fxprecision", options={"kernel": "triton"})
    with dispatch.observed() as served:
        found = real_model.site_errors(model, ids.input_ids.to(triton_device))
    assert ["triton" in call.kernel.lower() for call in served] == [True] * 3
    assert (found["sites"], found["wrong expert sets"]) == (3, 0)
    assert found["mean log-prob error"] < 5e-5
