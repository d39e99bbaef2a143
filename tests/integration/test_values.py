"""Faults that other systems have had, each with its right value, through `torch.compile`."""

import json

import pytest
import torch
import torch.nn.functional as F

import fxprecision
from fxprecision.errors import PrecisionWarning
from tests.support.helpers import (
    BF16,
    BOUND,
    FP16,
    FP32,
    TinyMoE,
    compiled,
    error,
    exact,
    head,
    padded,
    policy,
    python,
    randn,
    router,
    slow,
    tokens,
)  # fmt: skip


@pytest.fixture(params=["compiled", "applied"])
def prepare(request):
    """Put a model under a policy by either route."""

    def by_route(model, *inputs, policy=None):
        if request.param == "compiled":
            return compiled(model, policy=policy, fullgraph=True)(*inputs)
        fxprecision.apply(model, inputs, policy=policy)
        first, second = model(*inputs), model(*inputs)  # the second takes remembered decisions
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        return second

    return by_route


def test_a_gap_below_bf16_resolution_picks_the_right_expert(prepare):
    model, x = router(padded([[8, 0], [8, 1 / 64]])), padded([[1, 1]], repeat=4)
    assert model(x)[0].unique().tolist() == [8.0]
    logits, ids = prepare(model, x)
    assert logits[0].tolist() == [8.0, 8.015625]
    assert ids.unique().tolist() == [1]


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
@pytest.mark.parametrize("kernel", ["auto", "torch"])
def test_an_fp32_weight_is_exact_whatever_the_matmul_flag(precision, kernel):
    model = router(padded([[1], [1 + 2**-12]], FP32))
    torch.set_float32_matmul_precision(precision)
    try:
        logits, ids = compiled(model, kernel=kernel)(padded([[1]], repeat=32))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert logits[0].tolist() == [1.0, 1 + 2**-12]
    assert ids.unique().tolist() == [1]


def test_autocast_changes_no_site_and_stays_on_elsewhere(prepare):
    def forward(module, x):
        logits = F.linear(x.float(), module.gate.weight.float())
        return logits, logits.topk(2).indices, x @ x.T

    model, x = router(randn(8, 128, dtype=FP32), forward), randn(16, 128, dtype=FP32)
    with torch.autocast("cpu", BF16):
        logits, _, elsewhere = prepare(model, x)
    assert error(logits, exact(x, model.gate.weight)) < BOUND
    assert elsewhere.dtype == BF16


def test_a_trailing_float_does_not_hide_a_rounding(prepare):
    model = head(padded([[20, 0], [20, 0.05]]), lambda m, x: m.lm_head(x).float())
    logits = prepare(model, padded([[1, 1]], repeat=4))
    assert (logits[0, 1] - logits[0, 0]).item() == pytest.approx(0.05, abs=1e-4)


def test_softcap(prepare):
    model = head(padded([[60], [61], [62], [63]]), lambda m, x: torch.tanh(m.lm_head(x) / 30) * 30)
    logits = prepare(model, padded([[1]], repeat=4))
    assert logits[0].tolist() == pytest.approx([28.921, 28.989, 29.053, 29.114], abs=6e-4)


def test_an_fp16_head_does_not_overflow(prepare):
    model = head(padded([[30] * 64, [29] * 64], FP16))
    assert prepare(model, padded([[40] * 64], FP16, 4))[0].tolist() == [76800, 74240]


@pytest.mark.parametrize("chain", [["bfloat16", "float32"], ["float32", "bfloat16", "float32"]])
def test_an_output_chain_rounds_after_inductor_too(prepare, chain):
    model = head(padded([[700, 0], [1, 0]], FP32), lambda m, x: m.lm_head(x.float()) + 0)
    logits = prepare(model, padded([[100]], repeat=4), policy=policy("lm_head", output_dtype=chain))
    assert logits.dtype == FP32
    assert logits[0, 0] == 70144


def test_each_step_on_the_logits_rounds_as_eager_code_would(prepare):
    def forward(module, x):
        return (torch.tanh(module.lm_head(x) / 7).clamp(min=-0.9) * 7 + module.shift).float()

    model, x = head(randn(33, 128), forward, shift=randn(33)), randn(5, 128)
    logits = exact(x, model.lm_head.weight).bfloat16()
    want = (torch.tanh(logits / 7).clamp(min=-0.9) * 7 + model.shift).float()
    assert torch.equal(prepare(model, x, policy="native-lm-head"), want)


@pytest.mark.parametrize("kernel", ["auto", slow("triton")])  # tests/kernels has its shapes
def test_odd_shapes(kernel, triton_device):
    device = triton_device if kernel == "triton" else "cpu"
    model = head(randn(131, 77, device=device), bias=randn(131, device=device))
    function, x = compiled(model, kernel=kernel), randn(6, 154, device=device)
    for rows in (x[:0, :77], x[:1, :77], x[0, :77], x[::2, ::2], x.view(2, 6, 77)):
        assert error(function(rows), exact(rows, *model.parameters())) < BOUND


def test_weights_are_read_on_every_call_and_no_token_count_recompiles():
    model, x = head(randn(40, 128)), randn(9, 128)
    weight, function = model.lm_head.weight, compiled(model, dynamic=True)
    first = function(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        weight.data.neg_()
        assert torch.equal(function(x), -first)
        function(x).square().sum().backward()
        torch.optim.AdamW([weight], lr=0.5, fused=True).step()
        for rows in (x, randn(2, 128), randn(300, 128)):
            assert error(function(rows), exact(rows, weight)) < BOUND
    assert error(function(x), -first) > 0.1


_PROCESS = """
import json, sys, torch
from torch._dynamo.utils import counters
from tests.support.helpers import head, padded
options = {"policy": sys.argv[1], "dump": sys.argv[2]}
model = torch.compile(head(padded([[700, 0], [1, 0]])), backend="fxprecision", options=options)
with torch.no_grad():
    value = model(padded([[100]], repeat=4))[0, 0].item()
print(json.dumps([value, counters["inductor"]["fxgraph_cache_hit"]]))
"""


def test_an_edited_policy_in_a_new_process_with_the_same_cache(tmp_path):
    path, results = tmp_path / "policy.yaml", []
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCH_LOGS": "+fxprecision"}
    for output in ("float32", "[bfloat16, float32]", "float32"):
        path.write_text(f"version: 1\nrules:\n  - role: lm_head\n    output_dtype: {output}\n")
        done = python("-c", _PROCESS, path, tmp_path / "dumps", env=env)
        results.append(json.loads(done.stdout))
        assert done.stderr.count("detect_sites took") == 1
    assert results == [[70000, 0], [70144, 0], [70000, 1]]
    assert len(list(tmp_path.glob("dumps/*/report.json"))) == 3


def biased(module, x):
    scores = module.gate(x).sigmoid()
    ids = (scores + module.bias.to(scores.dtype)).topk(1).indices
    return scores.gather(1, ids).float(), ids


def biased_router():
    rows = torch.tensor([[0.503], [0.5]]).logit().tolist()
    model = router(padded(rows), biased)
    model.register_buffer("bias", torch.tensor([7.0, 7.01]))
    return model, padded([[1]], repeat=4)


def test_the_selection_bias_moves_the_choice_but_not_the_weight(prepare):
    weights, ids = prepare(*biased_router())
    assert (weights[0].item(), ids[0].item()) == (0.5, 1)


def test_a_changed_selection_bias_is_seen_by_the_next_call():
    model, x = biased_router()
    model.bias[0], function = 7.0065, compiled(model)
    assert function(x)[1][0] == 1
    model.bias[0] += 0.001
    assert function(x)[1][0] == 0


@pytest.mark.parametrize("upcast_again", [False, True])
def test_a_rounded_selection_bias_is_named(prepare, upcast_again):
    model, x = router(randn(256, 128), biased), randn(4, 128)
    model.register_buffer("bias", 7 + torch.arange(256) * 0.001)
    assert len(model.to(BF16).bias.unique()) == 9
    model.bias = model.bias.float() if upcast_again else model.bias
    with pytest.warns(PrecisionWarning, match="selection bias bias .* Reload it"):
        prepare(model, x)
    with pytest.raises(fxprecision.CoverageError, match="already been rounded"):
        fxprecision.verify(model, (x,))


@pytest.mark.parametrize("write", ["scatter_", "index_add_", "own dtype"])
def test_topk_weights_go_back_into_bf16(prepare, write):
    def forward(module, x):
        logits = module.gate(x)
        weights, ids = logits.softmax(-1, dtype=FP32).topk(2)
        weights = weights.to(logits.dtype)
        if write == "index_add_":
            return torch.zeros_like(x).index_add_(0, torch.arange(len(x)), x * weights[:, :1])
        dense = torch.zeros(len(x), 8, dtype=BF16 if write == "scatter_" else weights.dtype)
        dense.scatter_(1, ids, weights)
        return dense @ module.experts

    model, x = router(randn(8, 128, scale=0.1), forward, experts=randn(8, 128)), randn(6, 128)
    top = exact(x, model.gate.weight).softmax(-1).topk(2)
    dense = torch.zeros(6, 8).double().scatter(1, top.indices, top.values)
    want = x * top.values[:, :1] if write == "index_add_" else dense @ model.experts.double()
    out = prepare(model, x)
    assert out.dtype == BF16
    assert error(out, want) < 5e-3


def test_the_reproducible_preset_gives_a_row_the_same_bits_in_any_batch(prepare):
    def forward(module, x):
        logits = module.gate(x)
        return logits, *logits.softmax(-1).float().topk(4)

    model, x = router(randn(48, 1000, scale=0.03), forward), randn(1024, 1000)
    results = [prepare(model, x[-n:], policy="reproducible") for n in (1, 2, 17, 1024)]
    for result in results:
        assert all(torch.equal(a[-1], b[-1]) for a, b in zip(result, results[0], strict=True))


def test_a_lossy_cast_that_the_model_puts_on_an_operand_stays(prepare):
    def forward(module, x):
        return F.linear(x.half().bfloat16().float(), module.lm_head.weight.bfloat16().float())

    model, x = head(randn(40, 128, dtype=FP32), forward), randn(5, 128, dtype=FP32)
    want = exact(x.half().bfloat16(), model.lm_head.weight.bfloat16())
    assert error(prepare(model, x), want) < BOUND


@pytest.mark.parametrize(
    ("fields", "x_dtype", "w_dtype", "out_dtype"),
    [
        ({"weight_dtype": "bf16"}, FP32, BF16, FP32),
        ({"compute_dtype": "fp16"}, FP16, FP16, FP32),
        (
            {"weight_dtype": "bf16", "compute_dtype": "native", "output_dtype": "keep"},
            BF16,
            BF16,
            FP32,
        ),
        ({"compute_dtype": "fp64", "output_dtype": "fp64"}, FP32, FP32, torch.float64),
    ],
    ids=str,
)
def test_rule_fields(prepare, fields, x_dtype, w_dtype, out_dtype):
    model, x = head(randn(40, 128, dtype=FP32)), randn(5, 128, dtype=FP32)
    logits = prepare(model, x, policy=policy("lm_head", **fields))
    assert logits.dtype == out_dtype
    want = exact(x.to(x_dtype), model.lm_head.weight.to(w_dtype))
    assert error(logits, want) < (BOUND if out_dtype == FP32 else 1e-14)


@pytest.mark.parametrize(
    ("bias_dtype", "expert"), [("float32", 1), ("logits", 1), ("bf16", 0), ("keep", 0)]
)
def test_bias_dtype(bias_dtype, expert):
    model, x = biased_router()
    assert compiled(model, policy=policy(bias_dtype=bias_dtype))(x)[1][0] == expert


def test_a_model_with_no_site_gives_stock_inductors_bits():
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 9)
    ).to(BF16)
    x = randn(7, 64)
    with torch.no_grad():
        assert torch.equal(compiled(model)(x), torch.compile(model)(x))


def test_a_whole_model_on_the_triton_kernels(triton_device, op_calls, aten_graphs):
    model, ids = TinyMoE(layers=1).to(triton_device), tokens(1, 5).to(triton_device)
    with torch.no_grad():
        logits = compiled(model, kernel="triton")(ids)
    assert [(call.tail, call.spec.kernel) for call in op_calls] == [
        ("route", "triton"),
        ("store", "triton"),
    ]
    routed = exact(op_calls[0].x, model.layers[0].gate.weight).topk(2).indices
    assert torch.equal(op_calls[0].result[1], routed)
    assert error(logits[0], exact(op_calls[1].x, model.lm_head.weight)) < BOUND
