"""Megatron-Core's `TopKRouter`, which multiplies inside an `autograd.Function`."""

from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxprecision
from fxprecision.errors import PrecisionWarning
from tests.support.helpers import BF16, error, exact, randn

# Megatron-Core 0.16 names `torch.jit.script` as it loads, and never calls it. torch 2.16 has none.
with mock.patch.object(torch.jit, "script", getattr(torch.jit, "script", None), create=True):
    pytest.importorskip("megatron.core")
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from megatron.core.transformer.transformer_config import TransformerConfig


@pytest.fixture
def one_rank(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(moe_utils, "te_general_gemm", None, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    parallel_state.initialize_model_parallel()
    yield
    RouterReplay.global_router_replay_instances.clear()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def built(replays=False):
    config = TransformerConfig(
        num_layers=1, hidden_size=128, num_attention_heads=2, num_moe_experts=64, moe_router_topk=4,
        params_dtype=BF16, add_bias_linear=False, moe_enable_routing_replay=replays,
    )  # fmt: skip
    router = TopKRouter(config, moe_utils.get_default_pg_collection())
    router.set_layer_number(1)
    return router


def test_a_gemm_that_is_no_torch_op_is_refused(one_rank, monkeypatch):
    def extension(weight, x, dtype, **_):
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            return [(x @ weight.T).to(dtype)]

    monkeypatch.setattr(moe_utils, "te_general_gemm", extension)
    model, x = torch.nn.Sequential(OrderedDict(router=built())), randn(8, 1, 128)
    with pytest.warns(PrecisionWarning, match=r"router\.weight.*no torch op"):
        fxprecision.apply(model, (x,))
    with pytest.raises(fxprecision.CoverageError, match="no torch op"):
        fxprecision.verify(model, (x,))


@pytest.mark.parametrize("replays", [False, True])
def test_the_router_trains_under_the_policy(one_rank, replays):
    router = built(replays)
    x, seed = randn(256, 1, 128), randn(256, 64)
    weight = router.weight.detach().double().requires_grad_()
    logits = exact(x[:, 0], weight)
    ids = torch.rand(256, 64).topk(4).indices if replays else logits.topk(4).indices
    if replays:
        RouterReplay.set_replay_data([ids])
        RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    fxprecision.apply(router, (x,))
    with fxprecision.watch(router):
        weights, chosen = router(x)
        (weights * seed).sum().backward()
    want = torch.zeros_like(logits).scatter(1, ids, logits.gather(1, ids).softmax(-1))
    (want * seed).sum().backward()
    assert torch.equal(chosen, want > 0)
    assert error(weights, want.to(weights.dtype)) < 1e-3
    assert error(router.weight.grad, weight.grad) < 6e-3


class Model(torch.nn.Module):
    """It takes [batch, tokens] and works on [tokens, batch, hidden], as GPTModel does."""

    def __init__(self):
        super().__init__()
        self.embedding, self.router = torch.nn.Embedding(99, 128, dtype=BF16), built()

    def forward(self, tokens):
        return self.router(self.embedding(tokens).transpose(0, 1).contiguous())


@pytest.mark.parametrize("shape", [(3, 5), (4, 4), (1, 6), (6, 1)])
def test_ids_follow_their_tokens_with_the_batch_second(one_rank, shape):
    model, tokens = Model(), torch.randint(99, shape)
    fxprecision.apply(model, (torch.randint(99, (2, 7)),))
    logits = exact(model.embedding(tokens), model.router.weight)
    with fxprecision.record_routing(model) as routing:
        model(tokens)
    assert torch.equal(routing.ids[:, :, 0].sort().values, logits.topk(4).indices.sort().values)
    given = torch.rand(*shape, 64).topk(4).indices
    with fxprecision.replay_routing(model, given[:, :, None]):
        weights, chosen = (each.view(*shape[::-1], 64).transpose(0, 1) for each in model(tokens))
    want = torch.zeros_like(logits).scatter(2, given, logits.gather(2, given).softmax(-1))
    assert torch.equal(chosen, want > 0)
    assert error(weights, want) < 4e-3
