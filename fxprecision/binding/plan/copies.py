"""Binding the copies of a site that the example run did not reach, as the site itself is bound."""

import copy
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Function
from fxprecision.binding.runtime import forwards, wrapper
from fxprecision.binding.runtime.sites import BoundSite, Path, owner_at
from fxprecision.binding.runtime.wrapper import Binding
from fxprecision.patching import patch
from fxprecision.policy.model import rule_for
from fxprecision.report.bound import ATTRIBUTE, bindings_in
from fxprecision.semantics import names

Modules = Mapping[str, nn.Module]
Bindings = Mapping[str, Binding]


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _in_other_copies(modules: Modules, name: str) -> list[str]:
    """Return the same name within each of the other copies that peft keeps of a module."""
    if (found := names.COPY.search(name)) is None:
        return []
    before, after = name[: found.start()], name[found.end() :]
    saved = getattr(modules.get(before[:-1]), "modules_to_save", {})
    every = ["original_module", *(f"modules_to_save.{adapter}" for adapter in saved)]
    others = [each for each in every if each != found[0] and before + each in modules]
    return [before + each + after for each in others]


def _twin(binding: Binding) -> Binding:
    twin = copy.copy(binding)
    twin.sites, twin.paths, twin.hook = list(binding.sites), list(binding.paths), None
    return twin


def of_adapters(modules: Modules, bindings: Bindings) -> dict[str, Binding]:
    """Cover peft's `modules_to_save`. One copy runs at a time, so they are all one site.

    Returns the bindings for the modules within the other copies, and adds to those around them.
    """
    twins: dict[str, Binding] = {}
    for path, binding in bindings.items():
        if others := _in_other_copies(modules, path):
            twins |= {other: _twin(binding) for other in others if other not in bindings}
            continue
        for site, paths in list(zip(binding.sites, binding.paths, strict=True)):
            weights, biases = (_in_other_copies(modules, _joined(path, *p or ())) for p in paths)
            for i, weight in enumerate(weights):
                found = (weight, *biases[i : i + 1])
                own = [tuple(name[len(path) :].lstrip(".").split(".")) for name in found]
                binding.sites.append(site)
                binding.paths.append((own[0], own[1] if biases else paths[1]))
    return twins


def _class_of(module: nn.Module) -> type:
    return next(kind for kind in type(module).__mro__ if ATTRIBUTE not in vars(kind))


def _shape_at(module: nn.Module, path: Path) -> torch.Size | None:
    owner = owner_at(module, path)
    tensor = owner and nn_modules.own_tensor(*owner)
    return tensor.shape if isinstance(tensor, Tensor) else None


def _is_like(module: nn.Module, path: str, model: nn.Module, binding: Binding) -> bool:
    """Whether `module` has the code, the routers and the rules of the bound module `model`."""
    kind = _class_of(model)
    if _class_of(module) is not kind or kind.__module__.startswith("torch."):
        return False
    for site, (weight, _) in zip(binding.sites, binding.paths, strict=True):
        rule = rule_for(binding.policy, "router", names.module_path(_joined(path, *weight)))
        if rule is None or rule != site.rule:
            return False
        if _shape_at(module, weight) != _shape_at(model, weight):
            return False
    return bool(binding.sites)


def _renamed(site: BoundSite, name: str) -> BoundSite:
    """Return another site like this one. It is no column of a recording."""
    twin = copy.copy(site)
    twin.name, twin.choice, twin.runs = names.without_wrappers(name), None, ()
    if site.site is not None:
        evidence = [f"its module has the class and the shapes of that of {site.name}"]
        changes: Any = {"weight": twin.name, "module": names.module_path(twin.name)}
        twin.site = dataclasses.replace(site.site, evidence=evidence, **changes)
    return twin


def of_layers(
    modules: Modules, bindings: Bindings, ran: set[str], idle: Modules | None = None
) -> dict[str, Binding]:
    """Cover layers that did not run, such as those for multi-token prediction, by their class.

    Args:
        modules: The model's, by path.
        bindings: Its bindings, by the same paths.
        ran: The paths of the modules that need no cover.
        idle: The modules to cover, if they are not the model's own.
    """
    models, twins = [(p, b) for p, b in sorted(bindings.items()) if p and b.sites], {}
    for path, module in (modules if idle is None else idle).items():
        if path in ran or path in twins or (idle is None and path in bindings):
            continue
        like = next((p for p, b in models if _is_like(module, path, modules[p], b)), None)
        if like is None:
            continue
        pairs = zip(bindings[like].sites, bindings[like].paths, strict=True)
        sites = {site: _renamed(site, _joined(path, *weight)) for site, (weight, _) in pairs}
        for own, binding in bindings.items():
            there = path + own[len(like) :]
            if f"{own}.".startswith(f"{like}.") and there in (idle or modules):
                twins[there] = twin = _twin(binding)
                twin.sites, twin.entry, twin.body = [sites[s] for s in twin.sites], None, None
    return twins


def cover_draft_models(model: nn.Module) -> None:
    """Bind the layers that transformers builds for `generate(use_mtp=True)`, as it builds them.

    They are no part of the model, so this hooks the method that ties them to it.
    """
    configs = (getattr(module, "config", None) for module in model.modules())
    draft = getattr(sys.modules.get("transformers.modeling_layers"), "MtpModel", None)
    if draft is not None and any(getattr(config, "num_mtp_layers", None) for config in configs):
        patch(draft, "tie_with_main_model", _tie_and_bind)


def _tie_and_bind(tie: Function, draft: nn.Module, main_model: nn.Module) -> None:
    tie(draft, main_model)
    modules, bound = dict(main_model.named_modules()), dict(bindings_in(main_model))
    own = {p: m for p, m in draft.named_modules() if vars(m).get(ATTRIBUTE) is None}
    twins = of_layers(modules, {p: bound[m] for p, m in modules.items() if m in bound}, set(), own)
    classes = forwards.Classes()
    for twin in twins.values():
        twin.classes = classes
    wrapper.replace([], [(own[path], twin) for path, twin in twins.items()])
