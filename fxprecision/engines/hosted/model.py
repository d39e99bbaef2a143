"""The hosted model: one pass over an engine's flat batch, and the logits."""

import contextlib
import functools
from collections import Counter

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from fxprecision._torch import compilation, nn_modules
from fxprecision.aliases import Function, Kwargs
from fxprecision.binding.runtime import mode, positions
from fxprecision.engines.hosted.caches import Caches, Layers
from fxprecision.engines.hosted.passes import IMPLEMENTATION, Pass, Survey
from fxprecision.engines.hosted.weights import Weights
from fxprecision.engines.model_setup import kernel_of
from fxprecision.ops import served
from fxprecision.patching import replaced


class Hosted:
    """A language model of transformers, with the calls that an engine makes once it is bound.

    Attributes:
        weights: Loads and replaces them.
        decoder: The layers that read text.
        layers: What they cache. `survey` finds that.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.weights, self.layers = model, Weights(model), Layers([], [], [])
        text = type(model.config.get_text_config())
        parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
        self.decoder = [each for each in parts if type(each.config) is text][-1]
        self.windows = positions.spans_of(self.decoder.config)
        configs = [getattr(module, "config", None) for module in self.decoder.modules()]
        self._configs = list(
            {id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values()
        )

    def survey(self, tokens: int = 3) -> None:
        """Run the bound model with no cache, and fill `layers`."""
        self.kernel = kernel_of(self.decoder)
        masks = self._masks(ids := self.zeros(tokens))
        windows = {masks[kind].data_ptr(): window for kind, window in self.windows.items()}
        survey = Survey(self.kernel, self.decoder.config._attn_implementation == "eager", windows)
        self._output, self.layers = type(self._run(survey, ids, ids, masks)), survey.layers

    def zeros(self, tokens: int) -> Tensor:
        return torch.zeros(tokens, dtype=torch.long, device=self.model.device)

    def _masks(self, places: Tensor) -> dict[str, Tensor]:
        return {k: positions.spans_at(places, k, n)[None, None] for k, n in self.windows.items()}

    def _run(self, own: Pass, ids: Tensor, places: Tensor, masks: dict[str, Tensor]) -> ModelOutput:
        kinds = getattr(self.decoder.config, "layer_types", None)
        mask = (
            dict.fromkeys([*kinds, *positions.RECURRENT]) | masks
            if kinds
            else next(iter(masks.values()))
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(own.running())
            stack.enter_context(compilation.in_whole_graphs())
            for config in self._configs:
                stack.enter_context(
                    replaced(config, "_attn_implementation_internal", IMPLEMENTATION)
                )
            inputs = {"input_ids": ids[None].long(), "position_ids": places[None].long()}
            return self.decoder(**inputs, attention_mask=mask, use_cache=False)

    def hidden_states(self, ids: Tensor, places: Tensor, caches: Caches) -> Tensor:
        """Run one step. Returns [tokens, hidden] for `ids` and their positions, both [tokens]."""
        places = places if places.dim() == 1 else places[0]  # text has the same on an image's axes
        for name in self.weights.waiting:
            raise RuntimeError(f"only some parts of {name} have been loaded")
        own = Pass(self.layers, caches, self.kernel)
        return self._run(own, ids, places, self._masks(places))[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return [tokens, vocabulary] by the model's own `forward`, with its scale and softcap."""
        output = self._output(last_hidden_state=hidden[None])
        with replaced(self.decoder, "forward", lambda *_, **__: output):
            return self.model(input_ids=self.zeros(len(hidden))[None], use_cache=False).logits[0]

    def blocks(self) -> list[nn.Module]:
        """Return the decoder's layers, which are the list that holds most of its weights."""
        lists = [each for each in self.decoder.modules() if isinstance(each, nn.ModuleList)]
        sizes = Counter({each: sum(p.numel() for p in each.parameters()) for each in lists})
        return list(sizes.most_common(1)[0][0])

    def compile(self, enabled: bool = True) -> None:
        """Compile each layer apart. Those of one kind share their code, so start-up is short."""
        for block in self.blocks():
            # No code is patched as an engine serves, and checking that costs a tenth of a step.
            options: Kwargs = {"guard_filter_fn": torch.compiler.skip_guard_on_globals_unsafe}
            plain = nn_modules.plain_call(block)
            own = torch.compile(plain, backend="fxprecision", dynamic=True, options=options)
            call = functools.partial(_when_serving, block, own)
            nn_modules.set_call(block, call if enabled else None)


def _when_serving(block: nn.Module, compiled: Function, *args: object, **kwargs: object) -> object:
    """Any other call, such as a lone pass to compare with, stays eager."""
    if not served.thread.serving:
        return nn_modules.plain_call(block)(*args, **kwargs)
    return mode.afresh(compiled, args, kwargs)
