"""`check FILE.gguf`: whether the stored types meet a policy, and the options that would."""

from collections import defaultdict
from collections.abc import Iterator

from fxprecision.aliases import Json
from fxprecision.audit import gguf_file
from fxprecision.audit.gguf_file import BIAS, HEAD, Stored
from fxprecision.audit.loading import need
from fxprecision.audit.metrics import shown
from fxprecision.policy.model import BODY, ROLES, Policy, Rule, any_match
from fxprecision.semantics import selection_bias
from fxprecision.semantics.names import family, shared_name

_TYPES = {"float64": "F32", "float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_FLOATS = ("F32", "BF16", "F16")
_OPTIONS = {gguf_file.OUTPUT: "--output-tensor-type", gguf_file.EMBEDDING: "--token-embedding-type"}


def check(path: str, policy: Policy) -> Json:
    """Return the "sites", "findings" and "notes", and the "options" for `llama-quantize`."""
    stored = gguf_file.read(path)
    sites, options, notes = [], [], []
    failing = defaultdict[tuple[str, str], list[str]](list)
    for each in stored:
        rule = next((rule for rule in policy.rules if _covers(rule, each)), None)
        allowed = _allowed(rule, each) if rule else ()
        meets = each.type in allowed if allowed else None
        facts = {"tensor": each.name, "role": each.kind, "shape": each.shape, "type": each.type}
        sites.append(facts | {"allowed": allowed, "meets": meets})
        if meets is False:
            fault = f"is stored as {each.type}, but the policy needs {' or '.join(allowed)}"
            if each.kind == HEAD:
                options += [_OPTIONS[each.name], allowed[0].lower()]
            else:
                fault += ". llama-quantize only copies it, so convert again with --outtype f32"
            failing[family(each.name), fault].append(each.name)
        elif meets and allowed == ("F32",) and each.kind == BIAS:
            if selection_bias.was_rounded(each.values()):
                notes.append(
                    "A selection bias is F32, but its values were once rounded to 16 bits."
                )
        elif meets and each.type != "F32":
            notes.append(
                f"llama.cpp rounds the input of a {each.type} {each.kind} to that type, and on a "
                "GPU may round its result too. F32 avoids that."
            )
    findings = [f"{shared_name(names)} {fault}" for (_, fault), names in failing.items()]
    if policy.contracts or any(rule.batch_invariant or rule.role == BODY for rule in policy.rules):
        notes.append(
            "Only stored types were judged. No file makes llama.cpp batch-invariant, gives it a "
            "trainer's bits, or keeps a contract."
        )
    findings += _unmatched(policy, stored)
    return {
        "findings": findings,
        "notes": [*dict.fromkeys(notes)],
        "sites": sites,
        "options": options,
    }


def _allowed(rule: Rule, stored: Stored) -> tuple[str, ...]:
    """Return the types that hold what a rule asks for. The first is the one to recommend."""
    if stored.kind == BIAS:
        return ("F32",) if selection_bias.is_wanted_wide(rule) else _FLOATS
    if rule.weight_dtype != "keep":
        return tuple(dict.fromkeys([_TYPES[rule.weight_dtype], "F32"]))
    return tuple(dict.fromkeys([_TYPES.get(rule.compute_dtype, "F32"), *_FLOATS]))


def _role(stored: Stored) -> str:
    return "lm_head" if stored.kind == HEAD else "router"


def _paths(stored: Stored) -> list[str]:
    """Return the paths that its module has in any model that llama.cpp converts, and its own."""
    gguf = need("gguf", "gguf")
    if stored.kind == HEAD:
        names = gguf.TensorNameMap.mappings_cfg[gguf.MODEL_TENSOR.OUTPUT]
        return [*names, stored.name.removesuffix(".weight")]
    names = gguf.TensorNameMap.block_mappings_cfg[gguf.MODEL_TENSOR.FFN_GATE_INP]
    paths = [name.format(bid=stored.layer) for name in (*names, "blk.{bid}.ffn_gate_inp")]
    paths += [path.removesuffix(".layer") for path in paths]  # as transformers loads them
    return paths + [path.replace("model.", "model.language_model.") for path in paths]


def _names(patterns: tuple[str, ...], stored: Stored) -> bool:
    return any(any_match(patterns, path) for path in _paths(stored))


def _covers(rule: Rule, stored: Stored) -> bool:
    wanted = rule.role == _role(stored) and (not rule.targets or _names(rule.targets, stored))
    return wanted and not _names(rule.ignore, stored)


def _unmatched(policy: Policy, stored: list[Stored]) -> Iterator[str]:
    for rule in (rule for rule in policy.rules if rule.role in ROLES and rule.targets):
        if not any(_role(each) == rule.role and _names(rule.targets, each) for each in stored):
            yield f"{rule.where}: targets {list(rule.targets)} match no {rule.role} of the file"


def described(result: Json) -> list[str]:
    """Return the table of sites, with like layers in one row, and the options."""
    rows = defaultdict[tuple[str, ...], list[str]](list)
    for site in result["sites"]:
        verdict = {True: "meets it", False: "fails", None: "no rule"}[site["meets"]]
        cells = site["role"], "x".join(map(str, site["shape"])), site["type"], verdict
        rows[(family(site["tensor"]), *cells)].append(site["tensor"])
    header = ["tensor", "role", "shape", "stored as", "policy"]
    lines = [shown(("Sites", header, [[shared_name(n), *key[1:]] for key, n in rows.items()]))]
    if options := " ".join(result["options"]):
        lines.append("Quantise the unquantised file again, with these options:")
        lines.append(f"  llama-quantize {options} UNQUANTISED.gguf OUTPUT.gguf TYPE")
    return lines
