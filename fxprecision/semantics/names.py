"""What a module's path hints at. Structure finds sites; these only support it, or raise doubt."""

import re

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_INNER = re.compile(
    r"(\.(base_layer|original_module|modules_to_save\.\w+|parametrizations\.\w+))+$"
)
COPY = re.compile(r"(?<![^.])(original_module|modules_to_save\.[^.]+)(?![^.])")  # peft's
_HEAD = re.compile(
    r"(^|\.)((lm|vocab|token|output)_?(head|layer|proj\w*)|embed_out|unembed\w*|head|output)$", re.I
)
_ROUTER = re.compile(
    r"(^|\.)(\w*router(_gate)?|(moe_)?gate|gating)(\.(layer|linear|proj|classifier|wg))?$", re.I
)
_CLASSIFIER = re.compile(r"(^|[._])(classifier|score|value|v_head|cls)", re.I)


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def plain_path(path: str) -> str:
    """Return a module's path without the parts that compiling and checkpointing add."""
    return without_wrappers(f"{path}.")[:-1]


def without_copy(name: str) -> str:
    """Return a name that is the same for each of the copies that peft keeps of a module."""
    return COPY.sub("*", name)


def module_path(weight_name: str) -> str:
    """Return the path that `targets` match: the weight's module, or the adapter around it."""
    return _INNER.sub("", weight_name.rpartition(".")[0])


def family(name: str) -> str:
    """Return a weight's name without its layer numbers, which is the same for every layer."""
    return re.sub(r"\{[\d,-]+\}|\b\d+\b", "#", name)  # also of a `shared_name`


def like_a_head(path: str, outputs: int, vocabulary: int) -> bool:
    return bool(_HEAD.search(path)) and not (is_vague(path) and outputs < vocabulary / 2)


def is_vague(path: str) -> bool:
    """Whether a classifier, or a layer's last matrix, might have this name too."""
    return path.rpartition(".")[2] in ("head", "output")


def like_a_router(path: str) -> bool:
    return bool(_ROUTER.search(path))


def like_a_classifier(path: str) -> bool:
    return bool(_CLASSIFIER.search(path))


def shared_name(names: list[str]) -> str:
    """Write names that differ only in their numbers as one, such as `layers.{0-23}.gate`."""
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(_span(list(dict.fromkeys(column))) for column in columns)


def _span(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    if all(part.isdigit() for part in parts):
        first = int(parts[0])
        if [int(part) for part in parts] == list(range(first, first + len(parts))):
            return f"{{{parts[0]}-{parts[-1]}}}"
    return f"{{{','.join(parts)}}}"
