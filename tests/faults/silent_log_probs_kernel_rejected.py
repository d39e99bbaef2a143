"""The check on first use rejects the default log_probs kernels, so a GPU would always run torch
ops.
"""

import sys
import warnings

import torch

import fxprecision

x, w = (
    torch.randn(20, 128).half().requires_grad_(),
    (torch.randn(300, 128) * 0.1).half().requires_grad_(),
)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    fxprecision.log_probs(x, w, torch.randint(300, (20,)), kernel="triton").sum().backward()
told = [str(w.message) for w in caught if "fxprecision" in str(w.message)]
print("expected no fallback; got", told)
sys.exit(bool(told))
