"""One of two gloo ranks on loopback. Arguments: RANK STORE aot|inductor CASE..."""

import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxprecision
from fxprecision import events
from fxprecision.errors import PrecisionWarning
from tests.support.helpers import (
    BF16,
    BOUND,
    FP32,
    TinyMoE,
    compiled,
    error,
    exact,
    head,
    randn,
    rewritten,
    skip_inductor,
    tokens,
)
from tests.support.training import by_hand, losses_of


def share():
    return slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)


def ddp(mesh):
    model = TinyMoE(layers=1).float()
    want = losses_of(torch.nn.parallel.DistributedDataParallel(by_hand(model)), share())
    rules = [{"role": "router", "targets": ["layers.0.gate"]}, {"role": "lm_head"}]
    wrapped = compiled(torch.nn.parallel.DistributedDataParallel(model), policy={"rules": rules})
    assert losses_of(wrapped, share()) == pytest.approx(want, rel=1e-4)
    fxprecision.verify(wrapped, (tokens(), tokens()))


def fsdp(mesh):
    def sharded(model):
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, FP32))
        return model

    model = TinyMoE(layers=1).float()
    bound = sharded(copy.deepcopy(model))
    want = losses_of(sharded(by_hand(model)), share())
    fxprecision.apply(bound, (tokens(), tokens()))
    # Inductor would skip bf16 roundings outside the sites, which the eager reference makes.
    for ready in (compiled(sharded(model), emulate_precision_casts=True), bound):
        with events.op_calls.collected() as seen:
            got = losses_of(ready, share())
        assert got == pytest.approx(want, rel=1e-2), (got, want)
        assert {s.shape for s in seen if '"grad"' not in s.spec} == {(8, 32), (96, 32)}
        assert {p.dtype for p in ready.parameters()} == {FP32}
        fxprecision.verify(ready, (tokens(), tokens()))
    ids, given = tokens(), (torch.rand(2, 8, 1, 8).topk(2).indices + dist.get_rank()) % 8
    with fxprecision.replay_routing(bound, given), fxprecision.record_routing(bound) as routing:
        bound(ids, ids).backward()
    assert torch.equal(routing.ids, given)


def tensor_parallel(mesh):
    model = TinyMoE(layers=1, vocabulary=95).float()
    want = losses_of(by_hand(model))
    bound = copy.deepcopy(model)
    for each in (model, bound):
        parallelize_module(each, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    ids = tokens().clamp(max=94)
    assert rewritten(model, ids, ids)[2].sites[-1].op == "log_probs"
    fxprecision.apply(bound, (ids, ids))
    for ready in (compiled(model), bound):
        assert losses_of(ready) == pytest.approx(want, rel=1e-4)
        fxprecision.verify(ready, (ids, ids))
    placements(mesh)
    sharded_log_probs(mesh)


def placements(mesh):
    weight, x = randn(51, 32), randn(6, 32)
    model = head(weight.clone(), lambda m, x: m.lm_head(x).float() / 2)
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel(use_local_output=False)})
    logits = compiled(model)(x)
    assert logits.placements == (Shard(1),)
    assert error(logits.full_tensor(), exact(x, weight) / 2) < BOUND
    model = head(weight.clone())
    parallelize_module(model, mesh, {"lm_head": RowwiseParallel(input_layouts=Replicate())})
    with pytest.warns(PrecisionWarning, match="placement .* is not supported"):
        logits, _, report = rewritten(model, x)
    assert (logits.dtype, report.sites[0].status) == (BF16, "skipped")


def sharded_log_probs(mesh):
    weight, x = randn(501, 32, dtype=FP32, scale=0.3), randn(6, 32, dtype=FP32).requires_grad_()
    labels = torch.tensor([0, 250, 251, 500, -100, 7])
    shard = distribute_tensor(weight, mesh, [Shard(0)]).requires_grad_()
    with torch.profiler.profile(record_shapes=True) as profile:
        got = fxprecision.log_probs(x, shard, labels, entropy=True)
    sent = [
        e.input_shapes[0] for e in profile.events() if e.name.startswith("_c10d_functional::all")
    ]
    assert sent == [[1, 4, 6]]
    wide = [t.detach().double().requires_grad_() for t in (x, weight)]
    log_p, kept = exact(*wide).log_softmax(-1), labels >= 0
    want = log_p[range(6), labels] * kept, -(log_p.exp() * log_p).sum(-1) * kept
    assert max(map(error, got, want)) < BOUND
    torch.autograd.backward([sum(got).sum(), sum(want).sum()])
    assert shard.grad.placements == (Shard(0),)
    assert max(error(x.grad, wide[0].grad), error(shard.grad.full_tensor(), wide[1].grad)) < 2e-5


def bitwise(mesh):
    """Gathered weights and a row-parallel layer keep the bits."""
    model, ids = TinyMoE(layers=1), tokens()
    with fxprecision.apply(model, (ids,), policy="bitwise"):
        want = model(ids)
    gathered, split = copy.deepcopy(model), copy.deepcopy(model)
    for module in (*gathered.layers, gathered):
        fully_shard(module, mesh=mesh)
    fxprecision.apply(gathered, (ids,), policy="bitwise")
    with fxprecision.watch(gathered):
        got = gathered(ids)
        got.sum().backward()
    assert torch.equal(got, want)
    parallelize_module(split.layers[0].gate_proj, mesh, RowwiseParallel(input_layouts=Replicate()))
    fxprecision.apply(split, (ids,), policy="bitwise")
    assert torch.equal(split(ids), want)


if __name__ == "__main__":
    rank, store, compiler, *cases = sys.argv[1:]
    if compiler == "aot":
        skip_inductor(pytest.MonkeyPatch())
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=int(rank))
    mesh = init_device_mesh("cpu", (2,))
    for case in cases:
        torch.compiler.reset()
        torch.manual_seed(0)
        globals()[case](mesh)
        print(case)
    dist.barrier()
    dist.destroy_process_group()
    print("passed", flush=True)
