"""Exported programs, and bound models under the stock backend."""

import pytest
import torch

import fxprecision
from tests.support.helpers import BOUND, FP32, error, exact, head, python, randn, slow


def scaled_head():
    return head(randn(40, 128), lambda m, x: m.lm_head(x) / 8), randn(6, 128)


def test_a_bound_model_trains_under_the_real_inductor():
    model, x = scaled_head()
    fxprecision.apply(model, (x,))
    logits, seed = torch.compile(model, fullgraph=True)(x), randn(6, 40, dtype=FP32)
    logits.backward(seed)
    assert error(logits, exact(x, model.lm_head.weight) / 8) < BOUND
    assert error(model.lm_head.weight.grad, (seed.double().T @ x.double() / 8).bfloat16()) < 1e-3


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
