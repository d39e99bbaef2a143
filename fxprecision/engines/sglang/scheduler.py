"""The policy in one scheduler: find the sites as each model is built, and prove that they held."""

import contextlib
import copy
import functools
import json
import logging
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fxprecision.aliases import Args, Function, Kwargs, Layer
from fxprecision.engines import adapter
from fxprecision.engines.layers import as_read
from fxprecision.engines.settings import Settings
from fxprecision.engines.sglang import hooks, layers, options
from fxprecision.errors import CoverageError, PolicyError

_ALIKE = 0.05  # the relative distance within which a layer is taken to be only its GEMM


class _Reached(Exception):
    """Ends a trial of a block at its top-k, before any expert or collective runs."""


class EngineAdapter(adapter.EngineAdapter):
    def __init__(self) -> None:
        invariant = hooks.find(*hooks.OPTIONS)().deterministic.enable_deterministic_inference
        settings = Settings.read({}).under("SGLang", invariant, options.SWITCH)
        for contract in (each for each in settings.policy.contracts if not each.is_function):
            raise PolicyError(
                f"{contract.where}: the contract on {contract.op} cannot hold: SGLang calls ops "
                "out of the plugin's sight; name a function, or put the dtypes in the router's rule"
            )
        super().__init__(settings, "SGLang", logging.getLogger("sglang.fxprecision"))
        self._blocks: dict[nn.Module, nn.Module] = {}  # by their gates
        self._heads: dict[Layer, Layer] = {}  # by their logits processors
        self._trying, self.restored = False, list[nn.Module]()

    def adopt(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Take over a model that has been built, before its weights are loaded."""
        paths = {module: path for path, module in model.named_modules()}
        top_k = hooks.find(*hooks.TOP_K)
        for module, path in paths.items():
            if isinstance(module, top_k):
                self._adopt_router(model, module, paths, dtype)
            elif isinstance(module, hooks.find(*hooks.HEAD)):
                found = adapter.head_beside(model, path, hooks.find(*hooks.TABLE))
                if found is not None and hooks.find(*hooks.STAGES)().pp_group.is_last_rank:
                    self.sites[module] = _, engine_site = self.match_rule(
                        "lm_head", *found, dtype, dtype
                    )
                    if engine_site is not None:
                        layers.take_over_head(module, found[1], engine_site)
                        self._heads[module] = found[1]
        served = [path.rpartition(".")[0] for m, path in paths.items() if isinstance(m, top_k)]
        for module, path in paths.items():  # experts that choose for themselves
            within = any(path.startswith(f"{block}.") for block in served)
            if hasattr(module, "moe_runner_config") and not within:
                served.append(path.rpartition(".")[0])
                self.out_of_reach(model, served[-1], module, "feeds no TopK layer")

    def _adopt_router(
        self, model: nn.Module, top_k: Layer, paths: dict[nn.Module, str], dtype: torch.dtype
    ) -> None:
        path = paths[top_k].rpartition(".")[0]
        if (gate := layers.gate_in(block := model.get_submodule(path))) is None:
            self.out_of_reach(model, path, top_k, "is no layer with a row for each expert")
            return
        if gate not in self.sites:
            self.sites[gate] = self.match_rule("router", paths[gate], gate, dtype, None)
        if (engine_site := self.sites[gate][1]) is None:
            return
        layers.take_over_gate(gate, engine_site)
        self._blocks[gate] = block
        top_k.register_forward_pre_hook(functools.partial(self._read, gate), with_kwargs=True)
        if isinstance(bias := top_k.topk_config.correction_bias, Tensor):
            self.store_bias(model, bias, engine_site)

    def _read(self, gate: Layer, _: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not torch.compiler.is_compiling():
            as_read(gate, args[1] if len(args) > 1 else kwargs["router_logits"])
        if self._trying:
            raise _Reached

    def _try_router(self, gate: Layer, x: Tensor) -> None:
        """Run a gate, and then its block as far as the top-k. The first real pass is proved too."""
        plain = copy.copy(gate)
        if gate in self.restored:  # SGLang's own forward needs the dtype that it had loaded
            plain._parameters = {**gate._parameters, "weight": gate.weight.to(x.dtype)}
        self._compare(gate, gate.forward(x), lambda: gate.stock.forward(plain, x))
        gate.fxprecision.last, self._trying = None, True
        try:
            self._blocks[gate](x)
        except CoverageError as error:
            self.findings += error.findings
        except Exception:  # it has reached the top-k, or cannot run without a real batch
            pass
        gate.fxprecision.unproved, self._trying = True, False

    def _try_head(self, processor: Layer, head: Layer, x: Tensor) -> None:
        if processor._is_lm_head_vp(head) or getattr(processor, "verify_lm_head", None):
            name = processor.fxprecision.site.weight
            self.findings.append(f"{name} is multiplied by a kernel of SGLang's own")
        ours = processor._compute_lm_head(x, head)
        self._compare(processor, ours, lambda: processor.stock._compute_lm_head(processor, x, head))

    def _compare(
        self, layer: Layer, ours: Tensor | tuple[Tensor, ...], stock: Callable[[], object]
    ) -> None:
        """Make sure that the method which we replaced did no more than multiply."""
        got, theirs = (ours[0] if isinstance(ours, tuple) else ours).float(), None
        with contextlib.suppress(TypeError):  # it needs more arguments than the hidden states
            theirs = stock()
        theirs = theirs[0] if isinstance(theirs, tuple) and isinstance(ours, tuple) else theirs
        alike = isinstance(theirs, Tensor) and theirs.shape == got.shape
        if not alike or (theirs.float() - got).norm() > _ALIKE * got.norm():  # type: ignore[union-attr]
            self.findings.append(
                f"the layer of {layer.fxprecision.site.weight} does more than multiply by it; name "
                "it under `ignore` to go on"
            )

    def prove(self, scheduler: Any) -> None:
        runner = scheduler.tp_worker.model_runner

        def sample(layer: Layer) -> Tensor:
            values = torch.arange(4.0 * layer.weight.shape[1], device=layer.weight.device).sin()
            return values.view(4, -1).to(runner.model_config.dtype)

        with torch.inference_mode():
            for gate in self._blocks:
                self._try_router(gate, sample(gate))
            for processor, head in self._heads.items():
                self._try_head(processor, head, sample(head))
        if (self._blocks or self._heads) and any(hooks.find(*on)() for on in hooks.WHOLE_KERNELS):
            self.findings.append("a megakernel or monokernel runs the whole model; turn that off")
        self.check_loaded(hooks.find(*hooks.STAGES)().pp_group)
        self.conclude(runner.model, scheduler.max_prefill_tokens)
        forward = runner.forward

        def first_pass(*arguments: object, **named: object) -> Any:
            runner.forward = forward
            result = forward(*arguments, **named)
            self.judge_contracts()
            return result

        runner.forward = first_pass


_adapter = functools.cache(EngineAdapter)  # one for each scheduler's process


def around_building(
    build: Callable[..., nn.Module], model_config: Any, *rest: object, **named: object
) -> nn.Module:
    model = build(model_config, *rest, **named)
    _adapter().adopt(model, model_config.dtype)
    load = cast(Function, model.load_weights)

    def load_and_unround(
        *arguments: object, **named: object
    ) -> Any:  # before any graph is captured
        del vars(model)["load_weights"]
        result = load(*arguments, **named)
        source = (model_config.model_path, model_config.revision)
        _adapter().restored += _adapter().unround_routers(*source)
        return result

    vars(model)["load_weights"] = functools.wraps(load)(load_and_unround)
    return model


def around_start(start: Function, scheduler: Any) -> Any:
    _adapter()  # which refuses a policy before any weight is read
    result = start(scheduler)
    _adapter().prove(scheduler)
    return result


def report_of(scheduler: object) -> object:
    return json.loads(_adapter().report().to_json())
