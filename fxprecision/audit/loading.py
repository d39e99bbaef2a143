"""Turning a command's MODEL into a model, and its text into windows of tokens."""

import importlib
import inspect
import itertools
import json
import math
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision._torch.dispatcher import tree_leaves, tree_map
from fxprecision.aliases import PreTrainedConfig, PreTrainedModel, Tokenizer
from fxprecision.errors import InputError, first_line, suggest
from fxprecision.ir import dtypes
from fxprecision.tracing import recording

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText")


@dataclass
class Loaded:
    model: nn.Module
    inputs: recording.Inputs | None = None  # a factory's own
    tokenizer: Tokenizer = None  # if the model has one


def need(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"this needs {module}: install fxprecision's {extra!r} extra") from None


def is_factory(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", name)) and not os.path.exists(name)


def from_factory(name: str) -> Loaded:
    """Call `module:factory`. It returns a model, alone or with example inputs or a tokenizer."""
    sys.path.insert(0, os.getcwd())
    try:
        made = pkgutil.resolve_name(name)()
    except Exception as error:  # the user's own code
        raise InputError(f"cannot build {name}: {first_line(error)}") from None
    model, *rest = made if isinstance(made, tuple | list) and made else (made,)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module first, not {type(model).__name__}")
    if not rest:
        return Loaded(model)
    if hasattr(rest[0], "decode"):
        return Loaded(model, tokenizer=rest[0])
    kwargs = rest.pop() if hasattr(rest[-1], "keys") else {}
    args = rest[0] if len(rest) == 1 else rest
    return Loaded(model, recording.example_inputs(model, args, kwargs))


def base_and_adapter(name: str) -> tuple[str, Any]:
    """Return the model that `name` stands for and, if that is an adapter's folder, its config."""
    if not Path(name, "adapter_config.json").is_file() or Path(name, "config.json").is_file():
        return name, None
    peft = need("peft", "hf")
    try:
        config = peft.PeftConfig.from_pretrained(name)
    except Exception as error:
        raise _unloadable(name, error) from None
    if not config.base_model_name_or_path:
        raise InputError(f"{name} is an adapter, but its adapter_config.json names no base model")
    return config.base_model_name_or_path, config


def _configure(
    name: str, dtype: str | None, trust: bool
) -> tuple[PreTrainedConfig, type[PreTrainedModel], torch.dtype]:
    """Return the config, the class that builds it, and the dtype to build it in.

    A folder that holds a classifier or bare layers is built as that, and gets no head.
    """
    if dtype is not None and dtype.lower() not in dtypes.SPELLINGS:
        raise InputError(f"unknown dtype {dtype!r}; {suggest(dtype, dtypes.SPELLINGS)}")
    looks_local = name.startswith((".", os.sep, "~")) or name.count("/") > 1 or os.path.exists(name)
    if looks_local and not Path(name, "config.json").is_file():
        raise InputError(f"{name} is no model folder: it has no config.json")
    transformers = need("transformers", "hf")
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    except Exception as error:
        raise _unloadable(name, error) from None
    stated = dtypes.BY_NAME[dtypes.SPELLINGS[dtype.lower()]] if dtype else config.dtype
    held: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if getattr(held, "main_input_name", None) == "input_ids" and not held.can_generate():
        return config, held, stated or torch.bfloat16
    for auto_name in _AUTO_CLASSES[config.is_encoder_decoder :]:
        auto = getattr(transformers, auto_name)
        if type(config) in auto._model_mapping or auto_name in getattr(config, "auto_map", {}):
            return config, auto, stated or torch.bfloat16
    raise InputError(f"{name} is no language model ({config.model_type}); use module:factory")


def _unloadable(name: str, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(f"{name} brings its own code, which runs only with --trust-remote-code")
    return InputError(f"cannot load {name}: {first_line(error)}")


def without_weights(name: str, dtype: str | None, trust: bool) -> nn.Module:
    """Build the model on the meta device, with the dtypes that `from_pretrained` would give."""
    base, adapter = base_and_adapter(name)
    config, auto, chosen = _configure(base, dtype, trust)
    try:
        with torch.device("meta"):
            if hasattr(auto, "from_config"):
                model = auto.from_config(config, dtype=chosen, trust_remote_code=trust)
            else:
                model = auto._from_config(config, dtype=chosen)
            if adapter is not None:
                model.add_adapter(adapter)
        model.eval()
    except Exception as error:
        raise _unloadable(name, error) from None
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(loaded_dtype(model, key, tensor.dtype, chosen))
    return model


def loaded_dtype(
    model: nn.Module, key: str, built: torch.dtype, chosen: torch.dtype
) -> torch.dtype:
    kept = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if chosen == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    named = any(re.search(pattern.replace("*", ".*"), key) for pattern in kept)
    return torch.float32 if named and chosen in dtypes.HALVES else built


def with_weights(
    name: str, dtype: str | None, device: str | None, trust: bool, split: str | None = None
) -> Loaded:
    """`split` is "tp_size" or "fsdp_size": the way to shard the model among this job's ranks."""
    if is_factory(name):
        return from_factory(name)
    base, adapter = base_and_adapter(name)
    config, auto, chosen = _configure(base, dtype, trust)
    try:
        tokenizer = need("transformers", "hf").AutoTokenizer.from_pretrained(
            name if Path(name, "tokenizer_config.json").is_file() else base, trust_remote_code=trust
        )
        options = {"dtype": chosen, "trust_remote_code": trust, "output_loading_info": True}
        if split is not None:
            ways = [split, "ep_size"] if config.get_text_config().base_model_ep_plan else [split]
            options["distributed_config"] = dict.fromkeys(ways, torch.distributed.get_world_size())
        model, found = auto.from_pretrained(base, config=config, **options)
        if missing := sorted(found["missing_keys"]):  # which would have random values
            raise ValueError(f"its checkpoint lacks {missing[0]}")
        if adapter is not None:
            model.load_adapter(name)
        if split is None:
            model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except Exception as error:
        raise _unloadable(name, error) from None
    return Loaded(model.eval(), tokenizer=tokenizer)


SAMPLE = Path(__file__).with_name("sample.txt")
_BLOCK = 1 << 14  # characters


class Batch(NamedTuple):
    inputs: recording.Inputs
    ids: Tensor | None = None  # [sequences, tokens], where the inputs are text
    decode: Callable[[list[int]], str] | None = None


class _Bytes:
    """The tokenizer of a model that has none: UTF-8 bytes."""

    def encode(self, text: str, **_: object) -> list[int]:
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
    model = loaded.model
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


def half_of(
    loaded: Loaded, path: Path | None, tokens: int, window: int, index: int
) -> Iterable[Batch]:
    """Return every other window of the text from `index` on, or one half of a factory's batch."""
    if loaded.inputs and path is None:
        halves = tree_map(
            lambda v: v.tensor_split(2)[index] if isinstance(v, Tensor) and v.dim() else v,
            loaded.inputs,
        )
        whole = all(v.numel() for v in tree_leaves(halves) if isinstance(v, Tensor))
        return [of_inputs(halves)] if whole else []
    start = batches(loaded, path, min(tokens, window), window)
    window = math.ceil(sum(batch.ids.numel() for batch in start if batch.ids is not None) / 2)
    return itertools.islice(batches(loaded, path, tokens, window), index, None, 2)
