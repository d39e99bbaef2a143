import importlib.util
import os

import pytest
import torch
from hypothesis import settings

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
# Inductor otherwise builds and loads a probe for each instruction set, in every new process.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv("FXPRECISION_POLICY", raising=False)
    monkeypatch.delenv("FXPRECISION_DUMP", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def triton_device():
    """Where Triton kernels run: on the GPU if there is one, else under the interpreter."""
    if not HAS_TRITON:
        pytest.skip("no Triton")
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def with_cublas(monkeypatch, triton_device):
    """Without a GPU, give the CPU the `out_dtype` forms of mm and addmm, which it lacks."""
    from fxprecision.kernels.gpu import cublas

    def mm(a, b, out_dtype, out=None):
        product = a.to(out_dtype) @ b.to(out_dtype)
        return product if out is None else out.copy_(product)

    def addmm(c, a, b, out_dtype, out):
        return out.copy_(c + mm(a, b, out_dtype))

    with torch.library._scoped_library("aten", "IMPL") as library:
        if triton_device == "cpu":
            for name, run in (("mm.dtype", mm), ("mm.dtype_out", mm), ("addmm.dtype_out", addmm)):
                library.impl(name, run, "CPU")
            monkeypatch.setattr(cublas, "sums_in_fp32", lambda _: True)
        yield


@pytest.fixture(params=["auto", "triton", "torch"])
def kernel_on(request, monkeypatch):
    """Each implementation, with a device for it: C++, Triton and torch ops.

    These tests compare with float64 themselves. Under the interpreter a kernel's own check on first
    use takes far longer than they do, so it runs here only under `make test-all`. The tests of
    dispatch and of awkward shapes always run it.
    """
    if request.param == "triton" and not torch.cuda.is_available():
        if request.config.option.markexpr and HAS_TRITON:
            monkeypatch.setattr("fxprecision.kernels.gpu.selfcheck.check", lambda *_: None)
    device = request.getfixturevalue("triton_device") if request.param == "triton" else "cpu"
    return request.param, device


@pytest.fixture
def aten_graphs(monkeypatch):
    """Stop short of Inductor's code generation, and keep the forward graphs that it would get."""
    from tests.support.helpers import skip_inductor

    return skip_inductor(monkeypatch)


@pytest.fixture
def op_calls(monkeypatch):
    """Every forward call of a site's op, as it happens."""
    from fxprecision.ir.spec import decode
    from fxprecision.kernels import dispatch
    from tests.support.helpers import OpCall

    seen, run = [], dispatch.run

    def spy(tail, text, x, weight, **named):
        result = run(tail, text, x, weight, **named)
        rows = tuple(r.detach() for r in result) if isinstance(result, tuple) else result.detach()
        seen.append(OpCall(tail, decode(text), x.clone(), weight, named.get("bias"), rows))
        return result

    monkeypatch.setattr(dispatch, "run", spy)
    return seen
