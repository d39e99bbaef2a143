"""Reading text as windows of tokens, without ever holding all of it."""

import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision.audit.loading import Loaded
from fxprecision.errors import InputError
from fxprecision.tracing import recording

SAMPLE = Path(__file__).with_name("sample.txt")
_BLOCK = 1 << 14  # characters


class Batch(NamedTuple):
    inputs: recording.Inputs
    ids: Tensor | None = None  # [sequences, tokens], where the inputs are text
    decode: Callable[[list[int]], str] | None = None


class _Bytes:
    """The tokenizer of a model that has none: UTF-8 bytes."""

    bos_token_id = None

    def encode(self, text: str, **_: Any) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(i % 256 for i in ids).decode(errors="replace")


def blocks(path: Path) -> Iterator[str]:
    """Yield the text in pieces that end at a line's end where they can."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding) as file:
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                if "\0" in block:
                    raise InputError(f"{path} is not text: it holds NUL bytes")
                yield block
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16 text") from None


def check_readable(path: Path) -> None:
    """Fail now, before a model is loaded."""
    if not any(block.strip() for block in blocks(path)):
        raise InputError(f"{path} is empty")


def batches(loaded: Loaded, path: Path | None, tokens: int, window: int) -> Iterator[Batch]:
    """Yield at most `tokens` tokens of the text, or else the factory's own inputs."""
    if loaded.inputs is not None and path is None:
        yield of_inputs(loaded.inputs)
        return
    model: Any = loaded.model
    tables = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    if not tables:
        raise InputError("the model has no embedding to read text; its factory must return inputs")
    table = max(tables, key=lambda m: m.num_embeddings)
    tokenizer, config = loaded.tokenizer or _Bytes(), getattr(model, "config", None)
    window = min(window, getattr(config, "max_position_embeddings", None) or window)

    def batch(ids: list[int]) -> Batch:
        row = torch.tensor([ids], device=table.weight.device) % table.num_embeddings
        if "use_cache" not in inspect.signature(model.forward).parameters:
            return Batch(((row,), {}), row, tokenizer.decode)
        inputs = {"input_ids": row, "use_cache": False}
        if getattr(config, "is_encoder_decoder", False):
            inputs["decoder_input_ids"] = row
        return Batch(((), inputs), row, tokenizer.decode)

    pending: list[int] = []
    seen = False
    for block in blocks(path or SAMPLE):
        pending += tokenizer.encode(block, add_special_tokens=False)
        while tokens > 0 and len(pending) >= min(window, tokens):
            size, seen = min(window, tokens), True
            yield batch(pending[:size])
            pending, tokens = pending[size:], tokens - size
        if tokens <= 0:
            return
    if pending:
        yield batch(pending)
    elif not seen:
        raise InputError(f"the model's tokenizer makes no tokens of {path or 'the sample text'}")


def of_inputs(inputs: recording.Inputs) -> Batch:
    """Wrap a caller's inputs, noting their token ids if they have any."""
    args, kwargs = inputs
    ids = kwargs.get("decoder_input_ids", kwargs.get("input_ids", args[0] if args else None))
    is_text = isinstance(ids, Tensor) and not ids.is_floating_point() and ids.dim() == 2
    return Batch(inputs, ids if is_text else None)
