"""What a GPU would pay for one compiled layer: calls, host syncs and bytes. It needs no GPU.

A call is a line of Inductor's program that runs a kernel or an op. One layer's figures are those
of a model with two layers, less those of a model with one.
"""

import argparse
import re
import sys
import warnings
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch._inductor import config, metrics
from torch._inductor.utils import run_and_get_code
from transformers import AutoConfig, AutoModelForCausalLM

import fxprecision
from fxprecision.backend import backend
from fxprecision.compiler import fusion
from fxprecision.engines.hosted import startup_check
from fxprecision.engines.hosted.model import Hosted

MOST = 1.2  # the target, in times the calls of stock Inductor
ARCHITECTURES = ("llama", "qwen3", "gpt_neox", "granitemoe", "qwen3_moe", "glm4_moe")
_CALL = re.compile(r"(?:cpp|triton)_\w*fused\w*(?:\.run)?\(|extern_kernels\.|torch\.ops\.\w+\.\w+")
_VIEWS = re.compile(r"torch\.ops\.aten\.(view|reshape|set_)\b")
_SYNC = re.compile(r"\.item\(\)|\.tolist\(\)|aten\.nonzero\b")
_SIZES = {
    "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 128,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0,
    "num_experts": 16, "num_local_experts": 16, "n_routed_experts": 16, "num_experts_per_tok": 4,
    "first_k_dense_replace": 0,
}  # fmt: skip


class Cost(NamedTuple):
    calls: int
    syncs: int
    bytes: int


def cost_of(graphs: list[str]) -> Cost:
    """Count in the sources of some compiled graphs."""
    ends = ("def call(", "def benchmark_compiled_module")
    program = "".join(code.partition(ends[0])[2].partition(ends[1])[0] for code in graphs)
    lines = [line for line in program.splitlines() if not re.match(r"\s*(#|assert_)", line)]
    calls = sum(bool(_CALL.search(line)) and not _VIEWS.search(line) for line in lines)
    return Cost(calls, sum(bool(_SYNC.search(line)) for line in lines), metrics.num_bytes_accessed)


def built(architecture: str, layers: int) -> Any:
    torch.manual_seed(0)
    sizes = AutoConfig.for_model(architecture, **_SIZES, num_hidden_layers=layers)
    return AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16).eval()


@torch.no_grad()
def measure(architecture: str, layers: int, ours: bool) -> Cost:
    """Compile with dynamic shapes. Raises if our logits are not those of eager code."""
    model = built(architecture, layers)
    if ours:
        fxprecision.apply(model, policy="bitwise")
        assert fusion.is_exact({}, model.device)  # its trial is compiled now, and is not counted
    torch.compiler.reset()
    metrics.reset()
    compiled = torch.compile(model, backend=backend if ours else "inductor", dynamic=True)
    batches = [torch.randint(1, 500, shape) for shape in ((2, 19), (3, 70))]
    with config.patch(fx_graph_cache=False):
        cost = cost_of(run_and_get_code(compiled, input_ids=batches[0], use_cache=False)[1])
    for ids in batches if ours else ():
        got, want = (each(input_ids=ids, use_cache=False).logits for each in (compiled, model))
        assert torch.equal(got, want), f"{architecture} has other bits when it is compiled"
    return cost


def in_an_engine(architecture: str) -> Cost:
    """Count the graph that a hosted model's layers share. Its attention counts as one call."""
    hosted = Hosted(built(architecture, 2).requires_grad_(False))
    startup_check.bind(hosted, fxprecision.Policy.load("bitwise"), 128)
    torch.compiler.reset()
    with config.patch(fx_graph_cache=False):
        why, graphs = run_and_get_code(startup_check.compile_layers, hosted, 67)
    assert why is None and len(graphs) == 2, why  # the second is for a lone token
    return cost_of(graphs[:1])


def of_one_layer(architecture: str, ours: bool) -> Cost:
    one, two = (measure(architecture, layers, ours) for layers in (1, 2))
    return Cost(*(more - less for less, more in zip(one, two, strict=True)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    torch._logging.set_logs(inductor_metrics=True)  # Inductor counts bytes only then
    warnings.filterwarnings("ignore", "Dynamo detected a call")
    rows: list[dict[str, Any]] = []
    for name in parser.parse_args().architectures:
        stock, ours = (of_one_layer(name, own) for own in (False, True))
        rows.append({"layer": name, "stock calls": stock.calls, "ours": ours.calls})
        rows[-1] |= {"stock syncs": stock.syncs, "our syncs": ours.syncs}
        served = in_an_engine(name)
        rows[-1] |= {"hosted": served.calls, "hosted syncs": served.syncs}
        rows[-1] |= {"calls": ours.calls / stock.calls, "bytes": ours.bytes / stock.bytes}
    print(tabulate(rows, "keys", floatfmt=".2f"))
    return int(any(row["calls"] > MOST for row in rows))


if __name__ == "__main__":
    sys.exit(main())
