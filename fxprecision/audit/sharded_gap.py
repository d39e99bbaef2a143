"""`gap` between a tensor-parallel sampler and a trainer under FSDP2, each in its own processes."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

from fxprecision.audit import loading, processes
from fxprecision.audit.gap import Gap, GapReport
from fxprecision.audit.loading import Batch
from fxprecision.audit.whole_model import Run
from fxprecision.errors import InputError, PrecisionWarning
from fxprecision.policy.model import Policy


class Request(NamedTuple):
    """What both sides load and read, as the command's options give it."""

    model: str
    dtype: str | None
    device: str | None
    trust: bool
    text: Path | None
    tokens: int
    window: int
    policies: dict[str, Policy]


def measure(request: Request, sampler_ranks: int, trainer_ranks: int) -> GapReport:
    """The sampler goes first, and leaves its logits and experts in files for the trainer."""
    if loading.is_factory(request.model):
        raise InputError(
            "several ranks need a Hugging Face name or folder, which transformers shards"
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if request.device not in (None, device):
        raise InputError(f"several ranks run on {device}; choose GPUs with CUDA_VISIBLE_DEVICES")
    processes.check_devices(max(sampler_ranks, trainer_ranks), device)
    with tempfile.TemporaryDirectory() as folder:
        notes = processes.on_ranks(sampler_ranks, device, _sample, request, Path(folder))
        report = processes.on_ranks(trainer_ranks, device, _train, request, Path(folder))
    ranks = {"sampler_ranks": sampler_ranks, "trainer_ranks": trainer_ranks}
    sides = f"Ranks: {sampler_ranks} for the sampler, and {trainer_ranks} for the trainer."
    notes = [*dict.fromkeys([sides, *notes, *report.data["notes"]])]
    return GapReport(report.data | ranks | {"notes": notes})


def _loaded(request: Request, way: str, bar: tqdm) -> tuple[Gap, Iterator[Batch]]:
    warnings.simplefilter("ignore", PrecisionWarning)  # the notes say the same
    split = way if dist.get_world_size() > 1 else None
    loaded = loading.with_weights(
        request.model, request.dtype, request.device, request.trust, split
    )
    batches = loading.batches(loaded, request.text, request.tokens, request.window)
    return Gap(loaded.model, request.policies, bar.update), batches


def _sample(request: Request, folder: Path) -> list[str]:
    total, first = request.tokens * len(request.policies), dist.get_rank() == 0
    with tqdm(total=total, desc="decoding", unit="token", leave=False, disable=not first) as bar:
        gap, batches = _loaded(request, "tp_size", bar)
        runs = (run for batch in batches for run in gap.sampled(batch))
        for index, run in enumerate(runs):
            if first:
                torch.save(tuple(run), folder / str(index))
    return gap.notes


def _train(request: Request, folder: Path) -> GapReport:
    gap, batches = _loaded(request, "fsdp_size", tqdm(disable=True))
    files = sorted(folder.iterdir(), key=lambda file: int(file.name))
    runs = (Run(*torch.load(file, gap.model.device)) for file in files)
    for batch in batches:
        gap.add(batch, runs)
    return gap.result(request.model)
