"""`record_routing` and `replay_routing`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fxprecision
from fxprecision import record_routing, replay_routing
from fxprecision.kernels import dispatch
from tests.support.helpers import TinyMoE, error, exact, randn, router, slow, tokens


def bound(**options):
    model, ids = TinyMoE(**options), tokens()
    fxprecision.apply(model, (ids,))
    return model, ids


def recorded(model, *args, call=None, **kwargs):
    with record_routing(model) as routing:
        output = (model if call is None else call)(*args, **kwargs)
    return output, routing.ids


def test_topk_weights_come_from_the_live_logits():
    def forward(m, x):
        return m.gate(x).float().softmax(-1).topk(2)

    model, x = router(randn(8, 32), forward), randn(6, 32)
    fxprecision.apply(model, (x,))
    given = torch.rand(6, 8).topk(2).indices
    with replay_routing(model, given[:, None].to(torch.uint8).numpy()):
        weights, ids = model(x)
    assert torch.equal(ids, given)
    assert error(weights, exact(x, model.gate.weight).softmax(-1).gather(1, given)) < 2e-6


@pytest.mark.parametrize("backend", ["aot_eager", "fxprecision"])
def test_new_ids_compile_nothing_anew(backend, aten_graphs):
    model, ids = bound()
    own = recorded(model, ids)[1]
    fast = torch.compile(model, backend=backend, fullgraph=True)
    for shift in range(3):
        given = (own + shift) % 8
        with replay_routing(model, given):
            want = model(ids)
        with (
            torch.compiler.set_stance("fail_on_recompile" if shift else "default"),
            replay_routing(model, given),
        ):
            got, used = recorded(model, ids, call=fast)
        assert torch.equal(used, given)
        assert error(got, want) < 0.02


def softmax_first(m, x):
    weights, ids = m.gate(x).float().softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), ids


def by_groups(m, x):
    scores = m.gate(x).float().sigmoid()
    best = scores.view(-1, 4, 2).amax(-1).topk(2)[1]
    mask = torch.zeros(len(x), 4).scatter(1, best, 1)[..., None].expand(-1, 4, 2).reshape(-1, 8)
    ids = scores.masked_fill(~mask.bool(), 0.0).topk(2, sorted=False)[1]
    return scores.gather(1, ids) * 2.5, ids


@pytest.mark.parametrize("forward", [softmax_first, by_groups])
def test_a_compiled_replay_is_one_kernel_with_the_bits_of_a_free_run(forward, request):
    if forward is by_groups:  # Inductor builds the other
        request.getfixturevalue("aten_graphs")
    model, x = router(randn(8, 128, scale=0.1), forward), randn(6, 128)
    fxprecision.apply(model, (x,))
    fast = torch.compile(model, backend="fxprecision", fullgraph=True)
    free, own = fast(x)[0], recorded(model, x, call=fast)[1]
    with replay_routing(model, own), dispatch.observed() as served:
        assert torch.equal(fast(x)[0], free)
    assert [call.tail for call in served] == ["route"]
    with replay_routing(model, (own + 3) % 8):
        (got, ids), (want, _) = fast(x), model(x)
    assert torch.equal(ids, (own[0, :, 0] + 3) % 8)
    assert error(got, want.double()) < 2e-6
    grads = [torch.autograd.grad(w[:, 0].sum(), model.gate.weight)[0] for w in (got, want)]
    assert error(grads[0], grads[1].double()) < 1e-3


def test_torch_func_grad_replays_and_records():
    model, ids = bound()
    given = (recorded(model, ids)[1] + 1) % 8

    def loss(parameters):
        return torch.func.functional_call(model, parameters, (ids, ids))

    with replay_routing(model, given):
        model(ids, ids).backward()
        got, used = recorded(model, dict(model.named_parameters()), call=torch.func.grad(loss))
    assert torch.equal(used, given)
    assert max(error(got[name], p.grad) for name, p in model.named_parameters()) < 0.01


def test_a_token_with_no_ids_chooses_for_itself():
    model, ids = bound(layers=1)
    own = recorded(model, ids)[1]
    given = (own + 1) % 8
    given[0, :3] = -1
    with replay_routing(model, given):
        assert torch.equal(recorded(model, ids)[1], given.where(given >= 0, own))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids: ids[:, :, :1], "2 routers"),
        (lambda ids: ids[:, :5], "layers.0.gate.* 8 tokens"),
        (lambda ids: ids.repeat(1, 2, 1, 1), "layers.0.gate.* ran on 8 tokens"),
        (lambda ids: ids + 8, "layers.0.gate.* token 0 .*outside"),
        (lambda ids: ids * 0, "layers.0.gate.* token 0 .*repeated"),
        (lambda ids: ids.float(), "integers"),
    ],
)
def test_bad_ids_are_named_and_leave_the_model_as_it_was(change, message):
    model, ids = bound()
    want, own = recorded(model, ids)
    with pytest.raises((ValueError, TypeError), match=message), replay_routing(model, change(own)):
        model(ids)
    assert torch.equal(model(ids), want)


def test_what_cannot_be_replayed_is_named():
    with pytest.raises(ValueError, match="apply"), record_routing(TinyMoE()):
        pass
    model = router(randn(8, 32), lambda m, x: m.gate(x).softmax(-1).topk(2, dim=0))
    fxprecision.apply(model, (randn(6, 32),))
    with pytest.raises(ValueError, match=r"gate\.weight"), record_routing(model):
        pass


@pytest.fixture
def mixtral():
    pytest.importorskip("transformers", minversion="5.27")
    from tests.support import zoo

    model, inputs = zoo.build("mixtral")
    fxprecision.apply(model)
    return model, inputs["input_ids"]


def test_a_padded_generation_replays_in_one_pass_and_in_another_generation(mixtral):
    model, ids = mixtral
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"attention_mask": mask, "min_new_tokens": 4, "max_new_tokens": 4}
    sequences, own = recorded(model, ids, call=model.generate, **options)
    assert own.shape == (2, 15, 2, 2)
    given = (own + 3) % 8
    with replay_routing(model, given):
        assert torch.equal(recorded(model, sequences[:, :-1])[1], given)
    with replay_routing(model, given):
        assert torch.equal(recorded(model, ids, call=model.generate, **options)[1], given)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_replays_too_even_after_the_block(mixtral, reentrant):
    model, ids = mixtral
    given = (recorded(model.train(), ids)[1] + 1) % 8

    def gradients():
        model.zero_grad()
        with replay_routing(model, given):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return [p.grad for p in model.parameters()]

    want = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert all(map(torch.equal, gradients(), want))


@pytest.mark.parametrize(
    ("reentrant", "compiles"), [(False, False), (True, False), (False, True), slow(True, True)]
)
def test_one_backward_pass_gives_each_forward_pass_its_own_ids(reentrant, compiles):
    """The same tokens run free and under two replays, as micro-batches of a pipeline may."""
    model, ids = bound(layers=1)
    own, x = recorded(model, ids)[1], model.embed(ids).detach().requires_grad_()
    block = model.layers[0]
    run = torch.compile(block, backend="aot_eager") if compiles else block

    def gradients(call):
        model.zero_grad()
        losses = [call(x).float().square().sum()]
        for shift in (1, 2):
            with replay_routing(model, (own + shift) % 8):
                losses.append(call(x).float().square().sum() * 2**shift)
        with torch.no_grad():
            model(ids)
        sum(losses).backward()
        return block.gate.weight.grad, block.experts.grad

    want = gradients(run)
    got = gradients(lambda x: checkpoint(run, x, use_reentrant=reentrant))
    assert max(error(a, b) for a, b in zip(got, want, strict=True)) < 0.01


@pytest.mark.parametrize("kind", ["nested", "by hooks", "compiled"])
def test_other_kinds_of_checkpointing_replay_after_the_block(kind):
    model, ids = bound(layers=1)
    given, x = (recorded(model, ids)[1] + 1) % 8, model.embed(ids).detach().requires_grad_()
    block = model.layers[0]

    def gradient(call):
        model.zero_grad()
        with replay_routing(model, given):
            loss = call(x).float().square().sum()
        loss.backward()
        return block.gate.weight.grad

    def once(x):
        return checkpoint(block, x, use_reentrant=False)

    want = gradient(block)
    if kind == "nested":
        got = gradient(lambda x: checkpoint(once, x, use_reentrant=True))
    elif kind == "by hooks":
        got = gradient(pytest.importorskip("torch.distributed._composable").checkpoint(block))
    else:
        got = gradient(torch.compile(once, backend="aot_eager", fullgraph=True))
    assert error(got, want) < 0.01
