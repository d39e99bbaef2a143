"""Exported programs, and bound models under the stock backend."""

import copy

import pytest
import torch

import fxprecision
from tests.support.helpers import BOUND, TinyMoE, error, exact, head, python, randn, slow, tokens


def scaled_head():
    return head(randn(40, 128), lambda m, x: m.lm_head(x) / 8), randn(6, 128)


def test_a_bound_moe_trains_under_stock_inductor(op_calls):
    model, ids = TinyMoE(layers=1).float(), tokens()
    wide = copy.deepcopy(model).double()
    fxprecision.apply(model, (ids,))
    op_calls.clear()
    logits, want, seed = torch.compile(model, fullgraph=True)(ids), wide(ids), torch.randn(2, 8, 96)
    assert [call.spec.role for call in op_calls] == ["router", "lm_head"]
    torch.autograd.backward([logits, want], [seed, seed.double()])
    assert [call.spec.role for call in op_calls[2:]] == ["grad"] * 4
    assert error(logits, want) < BOUND
    for ours, exact_one in zip(model.parameters(), wide.parameters(), strict=True):
        assert error(ours.grad, exact_one.grad) < 2e-5


def test_inductor_pass_rewrites_an_exported_graph():
    model, x = scaled_head()
    module = torch.export.export(model, (x,)).module()
    fxprecision.InductorPass("accurate")(module.graph)
    assert error(module(x), exact(x, model.lm_head.weight) / 8) < BOUND


@pytest.mark.parametrize("kind", ["export", slow("aoti")])
@torch.no_grad()
def test_a_saved_program_runs_in_a_new_process(kind, tmp_path):
    (model, x), path = scaled_head(), str(tmp_path / "model.pt2")
    fxprecision.apply(model, (x,))
    program = torch.export.export(model, (x,))
    if kind == "aoti":
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    else:
        torch.export.save(program, path)
    torch.save(x, tmp_path / "x.pt")
    load = (
        "torch._inductor.aoti_load_package({!r})"
        if kind == "aoti"
        else "torch.export.load({!r}).module()"
    )
    values = str(tmp_path / "x.pt")
    code = f"torch.save({load.format(path)}(torch.load({values!r})), {values!r})"
    python("-c", f"import torch, fxprecision; {code}")
    assert error(torch.load(values), exact(x, model.lm_head.weight) / 8) < BOUND
