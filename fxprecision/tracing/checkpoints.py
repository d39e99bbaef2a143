"""Reading single tensors from the Hugging Face checkpoint that a model was loaded from."""

import contextlib
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class Stored(NamedTuple):
    file: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


def index(folder: str | Path) -> dict[str, Stored]:
    """Describe each tensor of the checkpoint in a folder, without reading its values."""
    import safetensors

    found: dict[str, Stored] = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safetensors.safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in list(file.keys())}
            for key, part in slices.items():
                found[key] = Stored(path, part.get_dtype(), tuple(part.get_shape()))
    pickled = [] if found else sorted(Path(folder).glob("pytorch_model*.bin"))
    for path in filter(zipfile.is_zipfile, pickled):  # torch's older format cannot be mapped
        for key, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items():
            found[key] = Stored(path, _NAMES.get(tensor.dtype, ""), tuple(tensor.shape))
    return found


def read(stored: Stored, key: str) -> Tensor:
    import safetensors

    if stored.file.suffix == ".bin":
        return torch.load(stored.file, "cpu", weights_only=True, mmap=True)[key].clone()
    with safetensors.safe_open(stored.file, "pt") as file:
        return file.get_tensor(key)


def likeness(name: str, shape: Sequence[int]) -> tuple[tuple[str, ...], str, tuple[int, ...]]:
    """Return what a tensor keeps through the renaming that is done on loading."""
    return tuple(re.findall(r"\b\d+\b", name)), name.rpartition(".")[2], tuple(shape)


def index_of(name: object, revision: str | None = None) -> dict[str, Stored]:
    """Return the `index` of a folder or a repository, if it is on this machine."""
    if not isinstance(name, str) or not name:
        return {}
    if Path(name).is_dir():
        return index(name)
    with contextlib.suppress(ImportError, ValueError):  # the name need not be a repository's
        from huggingface_hub import try_to_load_from_cache

        if isinstance(config := try_to_load_from_cache(name, "config.json", None, revision), str):
            return index(Path(config).parent)
    return {}
