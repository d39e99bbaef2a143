"""What a precision policy means, and the checks that a source must pass to become one."""

import dataclasses
import fnmatch
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch

from fxprecision import serialization
from fxprecision.aliases import Json, Kwargs
from fxprecision.errors import PolicyError, suggest
from fxprecision.ir import dtypes
from fxprecision.policy.source import Located, read_dict, read_file

FORMAT_VERSION = 1
ROLES = ("router", "lm_head")  # of sites
BODY = "body"  # the role of all that is no site
_BODY_FIELDS = ("role", "targets", "ignore", "compute_dtype", "batch_invariant")
# A later field counts only away from its default, so that stored fingerprints stay true.
_ALWAYS_HASHED = (
    *("role", "targets", "ignore", "weight_dtype", "compute_dtype", "output_dtype"),
    *("bias_dtype", "grad_dtype", "batch_invariant"),
)
_PRESETS = Path(__file__).with_name("presets")

Reader = Callable[[Located], object]
PolicySource: TypeAlias = "Policy | str | os.PathLike[str] | Mapping[str, Any]"


@serialization.stored
@dataclass(frozen=True)
class Rule:
    """The dtypes for the sites of one role, or for the body. Dtypes are held by full names."""

    role: str
    targets: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    weight_dtype: str = "keep"
    compute_dtype: str = "float32"
    output_dtype: tuple[str, ...] = ("float32",)  # empty for `keep`
    bias_dtype: str = "float32"
    grad_dtype: str = "float32"
    batch_invariant: bool = False
    where: str = field(default="", compare=False)

    def matches(self, role: str, path: str) -> bool:
        """Whether this rule covers a site of `role` in the module at `path`.

        For the body, a pattern that matches a module also matches all that lies within it.
        """
        parts = path.split(".")
        paths = [path, *(".".join(parts[:i]) for i in range(1, len(parts)) if role == BODY)]
        wanted = not self.targets or any(any_match(self.targets, each) for each in paths)
        return role == self.role and wanted and not any(any_match(self.ignore, p) for p in paths)


@serialization.stored
@dataclass(frozen=True)
class Contract:
    """The dtypes that a downstream op or Python function insists on, by argument name."""

    op: str  # `namespace::name`, or `module::name` for a function
    arguments: tuple[tuple[str, str], ...]
    on_mismatch: str = "cast"
    where: str = field(default="", compare=False)
    is_function: bool = False

    def name(self) -> str:
        """Return the op or function as a policy file writes it."""
        return self.op.replace("::", ".") if self.is_function else self.op


@serialization.stored
@dataclass(frozen=True, eq=False)
class Policy:
    """Which dtypes the routers and heads use. It is immutable; make one with `load`.

    Two policies are equal, and have the same `fingerprint`, when they mean the same.

    Attributes:
        rules: In order. A site gets the first that matches its role and its module's path.
        contracts: The dtypes that other ops demand of their arguments.
        name: The preset's name or the file's path, for reports.

    Example:
        >>> rules = [{"role": "router"}, {"role": "lm_head"}]
        >>> fxprecision.Policy.load({"rules": rules}) == fxprecision.Policy.load("accurate")
        True
    """

    rules: tuple[Rule, ...]
    contracts: tuple[Contract, ...] = ()
    name: str = "policy"

    @classmethod
    def load(cls, source: PolicySource) -> "Policy":
        """Read a policy.

        Args:
            source: A preset's name, the path of a YAML or JSON file, a dict or a `Policy`.

        Raises:
            PolicyError: If there is no such preset or file, or it is not valid. The message names
                the place.
        """
        if isinstance(source, Policy):
            return source
        if isinstance(source, Mapping):
            return _policy(read_dict(source), "policy")
        if not isinstance(source, str | os.PathLike):
            kind = type(source).__name__
            raise PolicyError(f"a policy is a preset name, a path, a dict or a Policy, not {kind}")
        if isinstance(source, str) and source.lower() in presets():
            return _policy(read_file(_PRESETS / f"{source.lower()}.yaml"), source.lower())
        if not os.path.exists(os.path.expanduser(source)):
            hint = suggest(source, presets())
            raise PolicyError(f"{os.fspath(source)!r} is no policy file and no preset; {hint}")
        return _policy(read_file(source), os.fspath(source))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the meaning: layout, comments, spelling and stated defaults do not count."""
        meaning = self.to_dict()
        for rule, stated in zip(self.rules, meaning["rules"], strict=True):
            for each in dataclasses.fields(rule):
                if each.name not in _ALWAYS_HASHED and getattr(rule, each.name) == each.default:
                    stated.pop(each.name, None)
        meaning["rules"].sort(key=lambda rule: rule["role"])  # order counts only within a role
        meaning["contracts"].sort(key=lambda each: each.get("op") or each["function"])
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:16]

    def to_dict(self) -> Json:
        """Return the policy with every default filled in, in a form that `load` accepts."""
        rules = []
        for rule in self.rules:
            fields = {k: list(v) if isinstance(v, tuple) else v for k, v in _fields(rule).items()}
            fields["output_dtype"] = fields["output_dtype"] or "keep"
            taken = _BODY_FIELDS if rule.role == BODY else fields
            rules.append({k: v for k, v in fields.items() if v != [] and k in taken})
        contracts = [
            {"function" if each.is_function else "op": each.name()}
            | {"arguments": dict(each.arguments), "on_mismatch": each.on_mismatch}
            for each in self.contracts
        ]
        return {"version": FORMAT_VERSION, "rules": rules, "contracts": contracts}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"Policy({self.name!r}, fingerprint={self.fingerprint!r})"


def presets() -> list[str]:
    """Return the names of the built-in policies."""
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def resolve(source: "PolicySource | None") -> Policy:
    """Load `source`, or else `$FXPRECISION_POLICY`, or else the preset `accurate`."""
    if source is None:
        source = os.environ.get("FXPRECISION_POLICY") or "accurate"
    return Policy.load(source)


def rule_for(policy: Policy, role: str, path: str) -> Rule | None:
    """Return the first rule that matches."""
    return next((rule for rule in policy.rules if rule.matches(role, path)), None)


def body_rules(policy: Policy) -> list[Rule]:
    """Return the rules that change the body. One that asks for nothing only makes an exception."""
    rules = [rule for rule in policy.rules if rule.role == BODY]
    return [rule for rule in rules if rule.batch_invariant or rule.compute_dtype == "float64"]


def kernel_at(policy: Policy, path: str, kernel: str = "auto") -> str | None:
    """Return the kernels for the module at `path`: `kernel`, "torch" for float64, or None."""
    rule = rule_for(policy, BODY, path)
    if rule not in body_rules(policy):
        return None
    return "torch" if rule.compute_dtype == "float64" else kernel  # type: ignore[union-attr]


def any_match(patterns: Iterable[str], path: str) -> bool:
    """Whether a glob, or a regular expression after `re:`, matches the whole of `path`."""
    return any(
        re.fullmatch(p[3:], path) if p.startswith("re:") else fnmatch.fnmatchcase(path, p)
        for p in patterns
    )


def _fields(record: Rule) -> Kwargs:
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.compare}


def _record(node: Located, what: str, readers: Mapping[str, Reader], required: list[str]) -> Kwargs:
    if not isinstance(node.value, dict):
        raise node.error(f"{what} must be a mapping with the keys {', '.join(readers)}")
    for key, item in node.value.items():
        if key not in readers:
            raise PolicyError(f"{item.key_where}: unknown key {key!r}; {suggest(key, readers)}")
    for key in required:
        if key not in node.value:
            raise node.error(f"{what} needs {key!r}")
    return {key: readers[key](item) for key, item in node.value.items()}


def _shown(node: Located) -> str:
    if isinstance(node.value, list | dict):
        return "a list" if isinstance(node.value, list) else "a mapping"
    return "nothing" if node.value is None else repr(node.value)


def _items(node: Located) -> list[Located]:
    if not isinstance(node.value, list):
        raise node.error(f"expected a list, got {_shown(node)}")
    return node.value


def _word(node: Located, what: str, spellings: Mapping[str, str]) -> str:
    if not isinstance(node.value, str | torch.dtype):
        choices = ", ".join(dict.fromkeys(spellings.values()))
        raise node.error(f"expected a {what} ({choices}), got {_shown(node)}")
    word = str(node.value).strip().lower().removeprefix("torch.")
    if word not in spellings:
        raise node.error(f"unknown {what} {str(node.value)!r}; {suggest(word, spellings)}")
    return spellings[word]


def _choice(what: str, *words: str) -> Callable[[Located], str]:
    return lambda node: _word(node, what, {word: word for word in words})


def _dtype(*words: str) -> Callable[[Located], str]:
    return lambda node: _word(node, "dtype", {**dtypes.SPELLINGS, **{w: w for w in words}})


def _chain(node: Located) -> tuple[str, ...]:
    if not isinstance(node.value, list):
        word = _dtype("keep", "native")(node)
        return () if word == "keep" else (word,)
    if not node.value:
        raise node.error("output_dtype is an empty list; write 'keep' to leave the model's casts")
    names = [_dtype("native")(item) for item in node.value]
    return tuple(name for i, name in enumerate(names) if i == 0 or name != names[i - 1])


def _flag(node: Located) -> bool:
    if not isinstance(node.value, bool):
        raise node.error(f"expected true or false without quotes, got {_shown(node)}")
    return node.value


def _patterns(node: Located) -> tuple[str, ...]:
    items = [node] if isinstance(node.value, str) else _items(node)
    for item in items:
        if not isinstance(item.value, str):
            raise item.error(f"expected a module path pattern in quotes, got {_shown(item)}")
        if item.value.startswith("re:"):
            try:
                re.compile(item.value[3:])
            except (re.error, OverflowError, RecursionError) as error:
                raise item.error(f"bad regex {item.value[3:]!r}: {error}") from None
    return tuple(sorted({item.value for item in items}))


def _targets(node: Located) -> tuple[str, ...]:
    if not (patterns := _patterns(node)):
        raise node.error("'targets' is empty; leave it out to match every site of the role")
    return patterns


def _rule(node: Located) -> Rule:
    readers: dict[str, Reader] = {
        "role": _choice("role", *ROLES, BODY),
        "targets": _targets,
        "ignore": _patterns,
        "weight_dtype": _dtype("keep"),
        "compute_dtype": _dtype("native"),
        "output_dtype": _chain,
        "bias_dtype": _dtype("keep", "logits"),
        "grad_dtype": _dtype(),
        "batch_invariant": _flag,
    }
    rule = Rule(**_record(node, "a rule", readers, ["role"]), where=node.where)
    for key, item in node.value.items() if rule.role == BODY else ():
        if key not in _BODY_FIELDS:
            raise PolicyError(
                f"{item.key_where}: the body keeps its dtypes, so its rule takes no {key!r}; "
                f"it takes {', '.join(_BODY_FIELDS[1:])}"
            )
        if key == "compute_dtype" and rule.compute_dtype not in ("float32", "float64"):
            raise item.error(f"the body sums in float32 or float64, not in {rule.compute_dtype}")
    return rule


def _op_name(node: Located) -> str:
    found = re.fullmatch(r"(?:torch\.ops\.)?(\w+)(?:::|\.)(\w+)", str(node.value).strip())
    if not found:
        hint = "; a Python function goes under 'function'" * ("." in str(node.value))
        raise node.error(f"expected an op name such as 'mylib::moe', got {_shown(node)}{hint}")
    return "::".join(found.groups())


def _function_name(node: Located) -> str:
    found = re.fullmatch(r"(\w+(?:\.\w+)*)[.:](\w+)", str(node.value).strip())
    if not found:
        raise node.error(f"expected a function such as 'mylib.moe.fused_moe', got {_shown(node)}")
    return "::".join(found.groups())


def _arguments(node: Located) -> tuple[tuple[str, str], ...]:
    if not isinstance(node.value, dict) or not node.value:
        raise node.error("'arguments' must map at least one argument name to a dtype")
    wanted = {}
    for name, item in node.value.items():
        if isinstance(item.value, str) and item.value.lower().startswith("like:"):
            wanted[name] = f"like:{item.value[5:].strip()}"
        else:
            wanted[name] = _dtype()(item)
    for name, item in node.value.items():
        other = name
        for _ in range(len(wanted) + 1):
            if not wanted.get(other, "").startswith("like:"):
                break
            other = wanted[other][5:]
        else:
            raise item.error(f"'like:' leads from {name!r} round in a circle")
    return tuple(sorted(wanted.items()))


def _contract(node: Located) -> Contract:
    readers: dict[str, Reader] = {
        "op": _op_name,
        "function": _function_name,
        "arguments": _arguments,
        "on_mismatch": _choice("remedy", "cast", "error"),
    }
    fields = _record(node, "a contract", readers, ["arguments"])
    if ("op" in fields) == ("function" in fields):
        raise node.error("a contract needs 'op' or 'function', and not both")
    if "function" in fields:
        fields |= {"op": fields.pop("function"), "is_function": True}
    return Contract(**fields, where=node.where)


def _version(node: Located) -> int:
    if node.value == str(FORMAT_VERSION):
        return FORMAT_VERSION
    if isinstance(node.value, bool) or not isinstance(node.value, int | float):
        raise node.error(f"'version' must be the number {FORMAT_VERSION}, got {_shown(node)}")
    if node.value != FORMAT_VERSION:
        advice = "; upgrade fxprecision" if node.value > FORMAT_VERSION else ""
        raise node.error(f"this release reads version {FORMAT_VERSION}, not {node.value}{advice}")
    return FORMAT_VERSION


def _policy(root: Located, name: str) -> Policy:
    if isinstance(root.value, dict) and "version" in root.value:
        _version(root.value["version"])  # first, since a later format may have other keys
    readers: dict[str, Reader] = {
        "version": _version,
        "rules": lambda node: tuple(map(_rule, _items(node))),
        "contracts": lambda node: tuple(map(_contract, _items(node))),
    }
    fields = _record(root, "a policy", readers, [])
    if "rules" not in fields and "contracts" not in fields:
        raise root.error("the policy is empty; it needs 'rules' or 'contracts'")
    contracts = fields.get("contracts", ())
    for i, contract in enumerate(contracts):
        if any(contract.op == earlier.op for earlier in contracts[:i]):
            raise PolicyError(f"{contract.where}: duplicate contract for {contract.name()!r}")
    rules = fields.get("rules", ())
    if name in presets():
        rules = tuple(dataclasses.replace(rule, where=f"preset {name}") for rule in rules)
    return Policy(rules, contracts, name)
