"""What `bitwise` costs on several ranks, beside plain bf16 under transformers' own plan.

The model is one layer at a real model's sizes, with random weights. Its vocabulary is small, since
both sides gather their logits alike. Bytes are those that rank 0 sends, with ring collectives.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor

import fxprecision
from benchmarks import bitwise
from benchmarks.contests import OURS
from benchmarks.runner import Row, Target, gain_over
from fxprecision._torch import dispatcher
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Kwargs
from fxprecision.audit import processes
from fxprecision.kernels import timing

STOCK, TIME = "the stock plan", 1.15
TARGET = Target(
    f"a sharded step: bitwise within {TIME}x of {STOCK}",
    lambda row: STOCK in row["rivals"],
    lambda row: 1 / gain_over(STOCK)(row),
    most=TIME,
)
_COMMON = {"num_hidden_layers": 1, "head_dim": 128, "vocab_size": 64}
MODELS: dict[str, Kwargs] = {
    "Qwen3-30B-A3B": _COMMON | {
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "Qwen3-32B": _COMMON | {
        "model_type": "qwen3", "hidden_size": 5120, "num_attention_heads": 64,
        "num_key_value_heads": 8, "intermediate_size": 25600,
    },
}  # fmt: skip
# The work, its rows and its tokens.
CASES: list[tuple[bitwise.Work, int, int]] = [
    (bitwise.decoding, 1, 16),
    (bitwise.decoding, 16, 16),
    (bitwise.prefill, 1, 256),
    (bitwise.training, 1, 256),
]


class Sent(dispatcher.TorchDispatchMode):
    """Counts the bytes that this rank sends, if all ranks take part in every collective."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0.0

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args, kwargs: Kwargs
    ) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # it comes back with plain tensors
        namespace, _, name = (dispatcher.op_name(op) or "").replace("_", "").partition("::")
        if "c10d" in namespace and name.startswith(("all", "reduce")):
            ranks = dist.get_world_size()
            tensors = [value for value in dispatcher.tree_leaves(args) if isinstance(value, Tensor)]
            share = (ranks - 1) / ranks * (2 if "allreduce" in name else 1)
            if "allgather" in name:
                share = ranks - 1
            elif "alltoall" in name and (sent := [a for a in args if isinstance(a, list)][1]):
                share = 1 - sent[dist.get_rank()] / max(1, sum(sent))
            self.bytes += share * tensors[-1].nbytes
        return op(*args, **kwargs)


def _seconds(run: timing.Run, device: str) -> float:
    dist.barrier()
    start = time.perf_counter()
    run()
    if device == "cuda":
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter() - start


def _on_a_rank(folder: str, device: str, cases: list[int], turns: int) -> list[Row]:
    from transformers import AutoConfig, AutoModelForCausalLM, logging
    from transformers.distributed import DistributedConfig

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    ranks, config = dist.get_world_size(), AutoConfig.from_pretrained(folder)
    sizes = {"tp_size": ranks} | ({"ep_size": ranks} if config.base_model_ep_plan else {})
    models = {
        name: AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, distributed_config=DistributedConfig(**sizes)
        )
        for name in (STOCK, OURS)
    }
    fxprecision.apply(models[OURS], policy="bitwise")
    rows = []
    for work, height, width in (CASES[i] for i in cases):
        torch.manual_seed(0)
        # Tokens must differ, or few experts would get any.
        ids = torch.randperm(height * width).view(height, width).to(device) % config.vocab_size
        runs = {name: work(model, ids) for name, model in models.items()}
        tokens = height if work is bitwise.decoding else ids.numel()
        rivals: dict[str, Row] = {name: {"kernel": ""} for name in runs}
        for name, run in runs.items():
            with Sent() as sent:
                run()
            rivals[name]["bytes_a_token"] = round(sent.bytes / tokens)
        count = turns * (5 if work is bitwise.decoding else 1)
        times = [{name: _seconds(run, device) for name, run in runs.items()} for _ in range(count)]
        for name in runs if turns else ():
            rivals[name]["wall_us"] = 1e6 * statistics.median(each[name] for each in times)
        title = f"{work.__name__} on {ranks} ranks"
        rows.append({"work": title, "tokens": tokens, "weight": "bf16", "rivals": rivals})
    return rows


def measure(
    name: str, sizes: Kwargs, ranks: int, device: str, cases: list[int], turns: int
) -> Iterator[Row]:
    """Yield rows as `gpu_check` has them."""
    from transformers import AutoConfig, AutoModelForCausalLM

    # With fewer heads of keys than ranks, engines repeat them.
    config = AutoConfig.for_model(
        **sizes | {"num_key_value_heads": max(ranks, sizes["num_key_value_heads"])}
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device(device):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for row in processes.on_ranks(ranks, device, _on_a_rank, folder, device, cases, turns):
            yield row | {
                "model": name,
                "floor_us": 0,
                "flops": 0,
                "memory_floor_us": 0,
                "failed": {},
            }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="*", type=int, default=[2])
    parser.add_argument("--only", nargs="*", type=int, help="places in the list of cases")
    parser.add_argument("--turns", type=int, default=3, help="0 only counts bytes")
    arguments = parser.parse_args()
    device, lines = "cuda" if torch.cuda.is_available() else "cpu", []
    cases = arguments.only or [*range(len(CASES))]
    for name, sizes in MODELS.items():
        for ranks in arguments.ranks:
            for row in measure(name, sizes, ranks, device, cases, arguments.turns):
                stock, ours = (row["rivals"][side] for side in (STOCK, OURS))
                line = {key: row[key] for key in ("model", "work", "tokens")}
                line |= {"stock, bytes a token": stock["bytes_a_token"]}
                line |= {"bytes": ours["bytes_a_token"] / stock["bytes_a_token"]}
                if arguments.turns:
                    line |= {"stock, ms": stock["wall_us"] / 1e3, "time": TARGET.figure(row)}
                lines.append(line)
    print(timing.machine(device))
    print(tabulate(lines, "keys", floatfmt=".2f"))
    return int(any(line.get("time", 0) > TIME for line in lines))


if __name__ == "__main__":
    sys.exit(main())
