"""The routers, selection biases and head of a llama.cpp model, as its GGUF file stores them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxprecision.audit.loading import need
from fxprecision.errors import InputError, first_line

if TYPE_CHECKING:
    from gguf import GGUFReader, ReaderTensor

ROUTER, BIAS, HEAD = "router", "selection bias", "lm_head"
OUTPUT, EMBEDDING = "output.weight", "token_embd.weight"
# llama.cpp gives every architecture's tensors the same names.
_IN_A_LAYER = re.compile(r"blk\.(\d+)\.(?:(ffn_gate_inp)\.weight|exp_probs_b\.(?:bias|weight))")
_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


@dataclass
class Stored:
    """One tensor. `kind` is `ROUTER`, `BIAS` or `HEAD`, and the head has no `layer`."""

    kind: str
    layer: int | None
    tensor: "ReaderTensor"

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def type(self) -> str:
        """As llama.cpp spells it: F32, BF16, Q6_K."""
        return self.tensor.tensor_type.name

    @property
    def shape(self) -> tuple[int, ...]:
        """In torch's order, which is the reverse of the file's."""
        return tuple(self.tensor.shape.tolist()[::-1])

    def values(self) -> Tensor:
        """Return the numbers that the stored ones stand for, in fp32."""
        try:
            found = need("gguf", "gguf").dequantize(self.tensor.data, self.tensor.tensor_type)
        except NotImplementedError:
            raise InputError(f"{self.name} is {self.type}, which gguf cannot decode") from None
        return torch.from_numpy(found.astype("float32")).reshape(self.shape)


def is_meant(model: str) -> bool:
    """Whether a command's MODEL is a GGUF file, or should be: no other kind of MODEL is a file."""
    return Path(model).is_file() or (model.lower().endswith(".gguf") and not Path(model).is_dir())


def read(path: str) -> list[Stored]:
    """Return the sites of a file, or of all parts of a split one, given any."""
    parts = [_opened(Path(path))]
    if (count := _field(parts[0], "split.count") or 1) != 1:
        if not _PART.search(path):
            raise InputError(f"{path} is one of {count} parts, but lacks the number in its name")
        names = [_PART.sub(rf"-{i + 1:05}\1", path) for i in range(count)]
        parts = [parts[0] if name == path else _opened(Path(name)) for name in names]
    tensors = {tensor.name: tensor for part in parts for tensor in part.tensors}
    found = [
        Stored(ROUTER if match[2] else BIAS, int(match[1]), tensor)
        for name, tensor in tensors.items()
        if (match := _IN_A_LAYER.fullmatch(name))
    ]
    found.sort(key=lambda each: (each.kind, each.layer))
    # A model that pools its tokens into one embedding has a table, but no head that shares it.
    pools = _field(parts[0], f"{_field(parts[0], 'general.architecture')}.pooling_type")
    heads = [name for name in (OUTPUT, EMBEDDING)[: 1 if pools else 2] if name in tensors]
    found += [Stored(HEAD, None, tensors[name]) for name in heads[:1]]
    if not found:
        raise InputError(f"{path} holds no router and no head; give the language model's own file")
    return found


def _field(file: "GGUFReader", key: str) -> int | None:
    return field.contents() if (field := file.get_field(key)) else None


def _opened(path: Path) -> "GGUFReader":
    gguf = need("gguf", "gguf")
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if magic != b"GGUF":
        raise InputError(f"{path} is no GGUF file: it does not begin with GGUF")
    try:
        return gguf.GGUFReader(path)
    except Exception as error:  # the library has no error of its own
        if re.search("GGMLQuantizationType|version", str(error)):
            raise InputError(f"gguf cannot read {path}: {first_line(error)}") from None
        raise InputError(f"{path} is cut short or damaged ({first_line(error)})") from None
