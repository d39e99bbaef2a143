"""Running a function on several ranks of this machine."""

import atexit
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from fxprecision.aliases import Args, Function
from fxprecision.errors import InputError, PolicyError


def check_devices(ranks: int, device: str) -> None:
    if device == "cuda" and ranks > (count := torch.cuda.device_count()):
        raise InputError(f"{ranks} ranks need as many GPUs, but there are {count}")


def on_ranks(ranks: int, device: str, function: Function, *args: object) -> Any:
    """Return what `function(*args)` gives on rank 0. If a rank fails, all are stopped.

    The ranks meet through a file and talk over loopback. `device` is "cpu" or "cuda".
    """
    check_devices(ranks, device)
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (ranks, device, Path(folder), function, args), ranks)
        except torch.multiprocessing.ProcessRaisedException:
            for told in Path(folder).glob("error*"):
                raise InputError(told.read_text()) from None
            raise
        return torch.load(Path(folder, "result"), weights_only=False)


def _rank(rank: int, ranks: int, device: str, folder: Path, function: Function, args: Args) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.dup2(2, 1)  # the command's stdout is for its result alone
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=ranks, rank=rank)
    try:
        result = function(*args)
    except (InputError, PolicyError) as error:
        (folder / f"error{rank}").write_text(str(error))
        raise
    if rank == 0:
        torch.save(result, folder / "result")
    dist.barrier()
    dist.destroy_process_group()
    # A mesh keeps gloo's threads alive, and they can abort Python as it shuts down.
    atexit.register(os._exit, 0)
