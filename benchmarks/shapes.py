"""The routers and heads that are benchmarked, with each model's own code for them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxprecision.ir.spec import Routing
from fxprecision.ir.steps import BIAS, Step, Steps, softcap_steps

TOKENS = (1, 4, 16, 64, 512, 4096, 16384)


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0
    scoring: str = "softmax"
    score_after: bool = False
    bias: bool = False
    selection_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = False
    scale: float = 1.0
    logit_divisor: float = 1.0
    softcap: float = 0.0

    def routing(self) -> Routing:
        """The routing that the passes find in `Router`."""
        score: Steps = (Step(self.scoring),)
        before, final = ((), score) if self.score_after else (score, ())
        final += (Step("normalize", 1e-20),) * self.renormalize
        final += (Step("mul", self.scale),) * (self.scale != 1)
        choice = before + (BIAS,) * self.selection_bias
        group_top = 2 if self.groups > 1 else 1
        counts = (self.groups, self.top_groups, group_top)
        return Routing(self.top_k, choice, before, final, *counts, keep_logits=False)

    def head_steps(self) -> Steps:
        divide = (Step("div", self.logit_divisor),) * (self.logit_divisor != 1)
        return (BIAS, *divide, *(softcap_steps(self.softcap) if self.softcap else ()))

    def head_epilogue(self, logits: Tensor) -> Tensor:
        if self.logit_divisor != 1:
            logits = logits / self.logit_divisor
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


_BIASED = {"scoring": "sigmoid", "selection_bias": True, "renormalize": True}
MODELS = (
    Model("deepseek-v3", 7168, 129280, 256, 8, groups=8, top_groups=4, scale=2.5, **_BIASED),  # type: ignore[arg-type]
    Model("glm-4.5-air", 4096, 151552, 128, 8, **_BIASED),  # type: ignore[arg-type]
    Model("glm-5", 6144, 154880, 256, 8, scale=2.5, **_BIASED),  # type: ignore[arg-type]
    Model("qwen3-30b-a3b", 2048, 151936, 128, 8),
    Model("qwen3-next", 2048, 151936, 512, 10, renormalize=True),
    Model("gpt-oss-120b", 2880, 201088, 128, 4, score_after=True, bias=True),
    Model("longcat-flash", 6144, 131072, 768, 12, selection_bias=True, scale=6.0),
    Model("mixtral", 4096, 32000, 8, 2),
    Model("granite-1b-a400m", 1024, 49155, 32, 8, score_after=True, logit_divisor=6.0),
    Model("gemma-2-2b", 2304, 256000, softcap=30.0),
)
MOE_MODELS = tuple(model for model in MODELS if model.experts)


def random_weight(rows: int, columns: int, dtype: torch.dtype, device: str) -> nn.Parameter:
    values = torch.empty(rows, columns, dtype=dtype, device=device).normal_(std=columns**-0.5)
    return nn.Parameter(values, requires_grad=False)


def logits_of(x: Tensor, weight: Tensor, bias: Tensor | None, form: str) -> Tensor:
    """The ways in which people write the GEMM: "upcast", "bf16", "out_dtype" or "float64"."""
    if form == "out_dtype":
        logits = torch.mm(x, weight.T, out_dtype=torch.float32)
        return logits if bias is None else logits + bias
    dtype = {"upcast": torch.float32, "bf16": torch.bfloat16, "float64": torch.float64}[form]
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class Router(nn.Module):
    """A whole router, written as model code writes it."""

    def __init__(self, model: Model, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.model = model
        self.weight = random_weight(model.experts, model.hidden, dtype, device)
        noise = torch.randn(model.experts, device=device)
        self.bias = nn.Parameter((noise * 0.1).to(dtype), False) if model.bias else None
        self.selection_bias: Tensor
        self.register_buffer("selection_bias", noise * 0.001)

    def forward(self, x: Tensor, form: str = "upcast") -> tuple[Tensor, Tensor]:
        model = self.model
        scores = logits_of(x, self.weight, self.bias, form)
        if not model.score_after:
            scores = scores.sigmoid() if model.scoring == "sigmoid" else scores.softmax(-1)
        choice = scores + self.selection_bias if model.selection_bias else scores
        if model.groups > 1:
            size = model.experts // model.groups
            group_scores = choice.view(-1, model.groups, size).topk(2, dim=-1)[0].sum(-1)
            best = group_scores.topk(model.top_groups, dim=-1, sorted=False)[1]
            mask = torch.zeros_like(group_scores).scatter_(1, best, 1)
            mask = mask.unsqueeze(-1).expand(-1, model.groups, size).reshape(-1, model.experts)
            choice = choice.masked_fill(~mask.bool(), float("-inf"))
        ids = choice.topk(model.top_k, dim=-1, sorted=False)[1]
        weights = scores.gather(1, ids)
        if model.score_after:
            weights = weights.softmax(-1)
        if model.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights if model.scale == 1 else weights * model.scale, ids


class Head(nn.Module):
    """A head and its epilogue."""

    def __init__(self, model: Model, device: str) -> None:
        super().__init__()
        self.model = model
        self.lm_head = nn.Linear(model.hidden, model.vocabulary, bias=False, device="meta")
        self.lm_head.weight = random_weight(model.vocabulary, model.hidden, torch.bfloat16, device)

    def forward(self, x: Tensor, form: str = "upcast") -> Tensor:
        return self.model.head_epilogue(logits_of(x, self.lm_head.weight, None, form))
