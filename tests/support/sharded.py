"""What each gloo rank does in `test_ranks.py`. One process's results are computed on every rank."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fxprecision
from benchmarks.ranks import Sent
from fxprecision.errors import PolicyError, PrecisionWarning
from tests.support import hybrids
from tests.support.helpers import BF16, FP32, compiled, error, randn, skip_inductor

_WIDE = {"hidden_size": 256, "vocab_size": 251, "num_hidden_layers": 2, "initializer_range": 0.05}
_EXPERTS = {"num_experts_per_tok": 4, "shared_expert_intermediate_size": 256}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True,
              "intermediate_size": 512, "head_dim": 64},
    "qwen2_moe": _EXPERTS,
    "deepseek_v3": {"num_experts_per_tok": 4, "n_group": 2, "topk_group": 2, "v_head_dim": 64},
    "qwen3_5_moe_text": _EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
}  # fmt: skip


@torch.no_grad()
def save_models(root):
    for name, sizes in MODELS.items():
        model = hybrids.build(name, **_WIDE, **sizes)
        for path, weight in model.named_parameters():
            if path.endswith("proj.bias"):
                weight.normal_(std=0.3)
        model.save_pretrained(root / name)


def load(folder, dtype=BF16, **sizes):
    if sizes and folder.name != "llama":
        sizes = {"ep_size": dist.get_world_size()} | sizes
    options = {"dtype": dtype, "distributed_config": sizes or None}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def bound(folder, **sizes):
    model = load(folder, **sizes)
    body = fxprecision.apply(model, policy="bitwise").report.body
    assert body.tried and not body.findings
    return model


def text(rows=2, length=19, seed=0):
    return torch.randint(3, 251, (rows, length), generator=torch.Generator().manual_seed(seed))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def decoded(model, ids, steps=2):
    cache, logits = None, []
    for part in ids.split([ids.shape[1] - steps, *[1] * steps], 1):
        output = model(part, cache=cache, use_cache=True)
        cache, logits = output.cache, [*logits, output.logits]
    return torch.cat(logits, 1)


def trained(model, ids, run=None):
    """Return the logits, and every gradient."""
    model.zero_grad()
    output = (run or model)(ids, labels=ids, use_cache=False)
    output.loss.backward()
    grads = {k: whole(p.grad) for k, p in model.named_parameters() if p.grad is not None}
    return output.logits.detach(), grads


def assert_close(got, want):
    assert got.keys() == want.keys()
    # A key's bias shifts all scores alike, so its gradient is only rounding.
    errors = {k: error(got[k], want[k]) for k in want if not k.endswith("k_proj.bias")}
    assert max(errors.values()) < 4e-2, max(errors.items(), key=lambda each: each[1])


def tensor_parallel(root, names=MODELS, **more):
    ids, ranks = text(), dist.get_world_size()
    for name in names:
        want, grads = trained(bound(root / name), ids)
        model = bound(root / name, tp_size=ranks, **more)
        with fxprecision.watch(model):
            assert torch.equal(decoded(model, ids), want), name
            got = trained(model, ids)
        assert torch.equal(got[0], want), name
        assert_close(got[1], grads)
        with torch.inference_mode():  # one token leaves some ranks with nothing to do
            assert torch.equal(model(ids[:1, :1]).logits, want[:1, :1]), name


def by_all_reduce(root):
    tensor_parallel(root, ["qwen2_moe", "deepseek_v3"], ep_implementation="all_reduce")


def by_all_to_all(root):
    tensor_parallel(root, ["qwen2_moe"], ep_implementation="all_to_all")


def idle_ranks(root):
    """Every token picks experts of the first half, so the last rank gets no row."""
    ids = text()
    for way in ("all_reduce", "all_to_all"):
        results = []
        for sizes in ({}, {"tp_size": dist.get_world_size(), "ep_implementation": way}):
            model = bound(root / "deepseek_v3", **sizes)
            model.model.layers[1].mlp.gate.e_score_correction_bias[:4] += 10
            results.append((*trained(model, ids), decoded(model, ids)))
        (want, grads, _), (got, own, sampled) = results
        assert torch.equal(got, want) and torch.equal(sampled, want)
        assert_close(own, grads)


def when_compiled(root):
    ids = text()
    for name in MODELS:
        torch.compiler.reset()
        want, grads = trained(bound(root / name), ids)
        model = bound(root / name, tp_size=dist.get_world_size())
        with torch.no_grad():
            cache = model(ids[:, :-1]).cache
            step = compiled(model, False, name == "llama")(ids[:, -1:], cache=cache)
        assert torch.equal(step.logits, want[:, -1:]), name
        got = trained(model, ids, compiled(model, False))
        assert torch.equal(got[0], want), name
        assert_close(got[1], grads)


def the_stock_plan_differs_and_comes_back(root):
    ids, model = text(), load(root / "qwen2_moe", tp_size=dist.get_world_size())
    placements, before = [p.placements for p in _sharded(model)], decoded(model, ids)
    with fxprecision.apply(model, policy="bitwise"):
        assert torch.equal(
            decoded(load(root / "qwen2_moe", tp_size=dist.get_world_size()), ids), before
        )
        fxprecision.apply(model, policy="bitwise").remove()
    assert [p.placements for p in _sharded(model)] == placements
    assert torch.equal(decoded(model, ids), before)
    with fxprecision.apply(model, policy={"rules": [{"role": "router"}, {"role": "lm_head"}]}):
        assert not torch.equal(decoded(model, ids), decoded(bound(root / "qwen2_moe"), ids))


def _sharded(model):
    return [p for p in model.parameters() if isinstance(p, DTensor)]


def _step(model, optimizer, ids):
    model(ids, labels=ids).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(_sharded(model), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return float(whole(norm))


def optimizers_and_checkpoints(root):
    """The optimizer has a state before `apply`, and goes on after `remove()`."""
    ids, ranks = text(), dist.get_world_size()
    for options in ({}, {"foreach": True}, {"fused": True}):
        ends = []
        for binds in (False, True):
            model = load(root / "llama", FP32, tp_size=ranks)
            optimizer = torch.optim.AdamW(_sharded(model), 1e-3, **options)
            norms = [_step(model, optimizer, ids)]
            with fxprecision.apply(model, policy="bitwise") if binds else contextlib.nullcontext():
                norms += [_step(model, optimizer, ids) for _ in range(2)]
            norms += [_step(model, optimizer, ids)]
            weight = model.model.layers[0].mlp.down_proj.weight
            ends.append((norms, whole(weight), whole(optimizer.state[weight]["exp_avg"])))
        assert ends[1][0] == pytest.approx(ends[0][0], rel=1e-2), options
        assert max(map(error, ends[1][1:], ends[0][1:])) < 1e-2, options
    model, plain = bound(root / "llama", tp_size=ranks), load(root / "llama", tp_size=ranks)
    _step(model, torch.optim.SGD(_sharded(model), 1.0), ids)
    want = decoded(model, ids)
    model.save_pretrained(root / "saved")
    dcp.save(model.state_dict(), checkpoint_id=root / "shards")
    dist.barrier()
    assert torch.equal(decoded(bound(root / "saved"), ids), want)
    dcp.load(plain.state_dict(), checkpoint_id=root / "shards")
    fresh = bound(root / "llama", tp_size=ranks)
    fresh.load_state_dict(plain.state_dict())
    assert torch.equal(decoded(fresh, ids), want)


def rollout_and_fsdp(root):
    """Each rank of the trainer takes its own rows of the rollout."""
    ranks, folder = dist.get_world_size(), root / "qwen2_moe"
    sampler = bound(folder, tp_size=2, fsdp_size=ranks // 2, ep_size=2)
    trainer, alone = bound(folder, fsdp_size=ranks), bound(folder)
    optimizer, own = torch.optim.AdamW(trainer.parameters(), 1e-2, foreach=False), dist.get_rank()
    seen = []
    for step in range(2):
        torch.manual_seed(0)
        options = {"do_sample": True, "min_new_tokens": 4, "max_new_tokens": 4}
        out = sampler.generate(
            text(ranks, 7), output_logits=True, return_dict_in_generate=True, **options
        )
        ids, labels = out.sequences, out.sequences[:, 7:, None]
        old = torch.stack(out.logits, 1).log_softmax(-1).gather(-1, labels)[own]
        logits, grads = trained(trainer, ids[own, None])
        new = logits[0, 6:-1].log_softmax(-1).gather(-1, labels[own])
        assert torch.equal((new - old).exp(), torch.ones(4, 1))
        if step == 0:
            assert_close(grads, trained(alone, ids)[1])
        seen.append(old)
        optimizer.step()
        for mine, theirs in zip(sampler.parameters(), trainer.parameters(), strict=True):
            values = whole(theirs.detach())
            if isinstance(mine, DTensor):
                values = distribute_tensor(
                    values, mine.device_mesh, mine.placements, src_data_rank=None
                )
            mine.data.copy_(values)
    assert not torch.equal(*seen)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(256)
        self.mlp = nn.Sequential(nn.Linear(256, 512), nn.SiLU(), nn.Linear(512, 256))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class _Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(256, 256), nn.LayerNorm(256)
        self.layers, self.lm_head = (
            nn.Sequential(_Block(), _Block()),
            nn.Linear(256, 256, bias=False),
        )

    def forward(self, ids):
        return self.lm_head(self.norm(self.layers(self.embed(ids))))


def sequence_parallel(root):
    """torch's own styles, alone and with FSDP2 over them, before or after `apply`."""
    ids, ranks, by_token = text(2, 8), dist.get_world_size(), Shard(1)
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=by_token),
        "layers.*.norm": SequenceParallel(),
        "layers.*.mlp": PrepareModuleInput(
            input_layouts=by_token, desired_input_layouts=Replicate()
        ),
        "layers.*.mlp.0": ColwiseParallel(),
        "layers.*.mlp.2": RowwiseParallel(output_layouts=by_token),
        "norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=by_token, output_layouts=Replicate()),
    }

    def results(model, run=None):
        model.zero_grad()
        logits = (run or model)(ids)
        F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
        return logits.detach(), {k: whole(p.grad) for k, p in model.named_parameters()}

    plain = _Stack().to(BF16)
    with fxprecision.apply(plain, (ids,), policy="bitwise"):
        want, grads = results(plain)
    plain.zero_grad()
    for order in ("apply", "fsdp apply", "apply fsdp", "apply compile", "compile"):
        sizes = (ranks // 2, 2) if "fsdp" in order else (1, ranks)
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("dp", "tp"))
        model = run = parallelize_module(copy.deepcopy(plain), mesh["tp"], plan)
        with pytest.MonkeyPatch.context() as patches:
            skip_inductor(patches)
            torch.compiler.reset()
            for step in order.split():
                if step == "apply":
                    fxprecision.apply(model, (ids,), policy="bitwise")
                elif step == "compile":
                    run = compiled(model, fullgraph=True, policy="bitwise")
                else:
                    for module in (*model.layers, model):
                        fully_shard(module, mesh=mesh["dp"])
            got = results(model, run)
        assert torch.equal(got[0], want), order
        assert_close(got[1], grads)


def a_sharded_head(root):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weight = randn(5003, 64, scale=0.3).requires_grad_()
    for tokens in (1, 37):
        x, labels = randn(tokens, 64).requires_grad_(), torch.randint(5003, (tokens,))
        labels[1::5], labels[2::9] = -100, 5002
        options = {"temperature": 0.7, "entropy": True, "batch_invariant": True}
        want = fxprecision.log_probs(x, weight, labels, **options)
        shard = distribute_tensor(weight.detach(), mesh, [Shard(0)]).requires_grad_()
        traced = torch.compile(fxprecision.log_probs, backend="aot_eager", fullgraph=True)
        for function in (fxprecision.log_probs, traced):
            got = function(x, shard, labels, **options)
            assert all(map(torch.equal, got, want))
            wanted = torch.autograd.grad(sum(want).sum(), (x, weight), retain_graph=True)
            grads = map(whole, torch.autograd.grad(sum(got).sum(), (x, shard)))
            assert max(map(error, grads, wanted)) < 1e-2


class _ByHand(nn.Module):
    def forward(self, x):
        dist.all_reduce(x := x.clone())
        return x


def what_cannot_be_exact(root):
    ranks = dist.get_world_size()
    model = load(root / "llama", tp_size=ranks)
    mine = "bitwise" if dist.get_rank() else "accurate"
    with pytest.raises(PolicyError, match=r"one policy, but rank 0 has .*, rank 1 has"):
        fxprecision.apply(model, policy=mine)
    with pytest.raises(PolicyError, match="one policy" if dist.get_rank() else "missing.yaml"):
        fxprecision.apply(model, policy="bitwise" if dist.get_rank() else "missing.yaml")
    model.model.layers[0].mlp.down_proj = nn.Sequential(
        model.model.layers[0].mlp.down_proj, _ByHand()
    )
    with pytest.warns(PrecisionWarning, match=r"down_proj.1 is not invariant .* across ranks"):
        fxprecision.apply(model, policy="bitwise")
    model = load(root / "qwen2_moe", tp_size=ranks)
    model.set_experts_implementation("eager")
    with pytest.warns(PrecisionWarning, match="its eager experts"):
        fxprecision.apply(model, policy="bitwise")


def decoding_moves_no_weight(root):
    ranks = dist.get_world_size()
    model = bound(root / "llama", tp_size=ranks)
    with torch.no_grad(), Sent() as sent:
        model.model.layers[0].mlp(randn(1, 1, 256))
    assert sent.bytes == (512 + 256) * 2 * (ranks - 1) / ranks


def run(root, cases):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", PrecisionWarning)
    for case in cases:
        torch.manual_seed(0)
        globals()[case](root)
    return cases
