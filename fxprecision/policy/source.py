"""Turning a policy file or dict into plain values that remember where they were written."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fxprecision.errors import PolicyError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # counted with every alias expanded

_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Located:
    """A scalar, a list of `Located` or a dict of them, with its place for error messages."""

    value: Any
    where: str
    key_where: str = ""  # where its key stands, if it is a value of a mapping

    def error(self, message: str) -> PolicyError:
        return PolicyError(f"{self.where}: {message}")


def read_file(path: str | os.PathLike[str]) -> Located:
    """Read a YAML or JSON file. No tag is resolved to a Python object, so no code runs."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise PolicyError(f"{path}: cannot read the policy: {cause}") from None
    if len(data) > MAX_BYTES:
        raise PolicyError(f"{path}:1: the file is larger than the limit of {MAX_BYTES >> 10} KiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(
            f"{path}:{line}: the file is not Unicode text; save it as UTF-8"
        ) from None
    text = _tidied(text)
    try:
        _check_limits(text, str(path))
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(part for part in (error.context, error.problem) if part)
        raise PolicyError(f"{path}:{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise PolicyError(f"{path}:{line}: not valid YAML: {error.reason}") from None
    if root is None or root.tag == f"{_TAG}null":
        raise PolicyError(f"{path}:1: the file is empty; a policy needs 'rules'")
    return _from_yaml(root, str(path))


def read_dict(source: Mapping[str, object]) -> Located:
    """Read a policy given as Python values, under the same limits as a file."""
    budget = MAX_VALUES

    def convert(value: object, where: str, depth: int) -> Located:
        nonlocal budget
        budget -= 1
        if depth > MAX_DEPTH or budget < 0:
            raise PolicyError(
                f"policy: over the limit of {MAX_DEPTH} levels or {MAX_VALUES} values"
            )
        if isinstance(value, Mapping):
            value = {str(k): convert(v, f"{where}[{k!r}]", depth + 1) for k, v in value.items()}
        elif isinstance(value, list | tuple):
            value = [convert(v, f"{where}[{i}]", depth + 1) for i, v in enumerate(value)]
        return Located(value, where, where)

    return convert(source, "policy", 0)


def _tidied(text: str) -> str:
    """Remove what PyYAML refuses though it means nothing, keeping every line in its place.

    That is no-break spaces, tabs at a line's end, and JSON's tabs and `//` comment lines.
    """
    lines = [line.rstrip(" \t\r") for line in text.replace("\u00a0", " ").split("\n")]
    as_json = "\n".join("" if line.lstrip().startswith("//") else line for line in lines)
    try:
        json.loads(as_json)
    except (ValueError, RecursionError):
        return "\n".join(lines)
    return as_json.replace("\t", " ")


def _check_limits(text: str, path: str) -> None:
    """Measure the document from its events, before anything is built or expanded."""
    anchors: dict[str, tuple[int, int]] = {}  # name: (values, levels)
    opened: list[tuple[str | None, int]] = []
    deepest: list[int] = [0]
    total = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        where = f"{path}:{event.start_mark.line + 1}"  # type: ignore[union-attr]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise PolicyError(f"{where}: alias *{event.anchor} names no finished anchor")
            values, levels = anchors[event.anchor]
            total += values
            deepest[-1] = max(deepest[-1], len(opened) + levels)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
            if event.anchor:
                anchors[event.anchor] = (1, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            deepest.append(len(opened))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), deepest.pop()
            deepest[-1] = max(deepest[-1], depth)
            if anchor:
                anchors[anchor] = (total - before, depth - len(opened))
        if deepest[-1] > MAX_DEPTH:
            raise PolicyError(f"{where}: nesting is deeper than the limit of {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise PolicyError(f"{where}: over the limit of {MAX_VALUES} values, aliases expanded")


def _from_yaml(node: yaml.Node, path: str, key_where: str = "") -> Located:
    where = f"{path}:{node.start_mark.line + 1}"
    kind = node.tag.removeprefix(_TAG)
    value: Any
    if isinstance(node, yaml.MappingNode) and kind == "map":
        value = _mapping(node, path)
    elif isinstance(node, yaml.SequenceNode) and kind == "seq":
        value = [_from_yaml(item, path) for item in node.value]
    elif isinstance(node, yaml.ScalarNode) and kind in ("str", "timestamp", "value"):
        value = node.value
    elif isinstance(node, yaml.ScalarNode) and kind in ("int", "float", "bool", "null"):
        try:
            value = yaml.constructor.SafeConstructor().construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise PolicyError(f"{where}: {node.value[:40]!r} is not a valid {kind}") from None
    else:
        raise PolicyError(f"{where}: the YAML tag {kind!r} is not allowed in a policy")
    return Located(value, where, key_where)


def _mapping(node: yaml.MappingNode, path: str) -> dict[str, Located]:
    own: dict[str, Located] = {}
    for key, item in node.value:
        where = f"{path}:{key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise PolicyError(f"{where}: a key must be a plain word")
        if key.value in own:
            first = own[key.value].key_where
            raise PolicyError(f"{where}: duplicate key {key.value!r}, first given at {first}")
        own[key.value] = _from_yaml(item, path, where)
    if merge := own.pop("<<", None):
        for base in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(base.value, dict):
                raise base.error("'<<' takes a mapping or a list of mappings")
            own = {**base.value, **own}
    return own
