import pytest
import torch

from fxprecision.binding import body_mode
from fxprecision.kernels.body import choice


class Body:
    """Calls a function under the body, with one family of kernels, on tensors that it moves."""

    def __init__(self, kernel, device):
        self.kernel, self.device = kernel, device

    def __call__(self, function, *args, **kwargs):
        args = [a.to(self.device) if isinstance(a, torch.Tensor) else a for a in args]
        result = body_mode.under(self.kernel, function, args, kwargs)
        return result.cpu() if isinstance(result, torch.Tensor) else [r.cpu() for r in result]


@pytest.fixture
def body(kernel_on):
    kernel, device = kernel_on
    yield Body(kernel, device)
    used = choice.kernels_for(kernel, torch.empty(0, device=device).device)
    assert used.name == {"auto": "C++", "triton": "Triton", "torch": "float64"}[kernel]
