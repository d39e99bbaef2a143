"""Having vLLM allocate a hosted model's pages and states, and hand over each step's tables."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.aliases import Function, Layer, VllmConfig
from fxprecision.engines.hosted.caches import Layers, Rows, State, States, in_rows
from fxprecision.engines.vllm import hooks
from fxprecision.errors import CoverageError
from fxprecision.kernels.body.pages import Pages

_context, _between_graphs = hooks.find(*hooks.CONTEXT), hooks.find(*hooks.BREAK)


class _Step:
    """What vLLM says of one step, for all layers that share a table."""

    def __init__(self, common: Any, block_size: int) -> None:
        self.common, self._block_size = common, block_size
        self.starts = common.query_start_loc[: common.num_reqs + 1]

    @functools.cached_property
    def rows(self) -> list[Rows]:
        """A request's state is in the block of its last token. vLLM has copied it there."""
        common, count = self.common, self.common.num_reqs
        lengths = common.seq_lens[:count]
        last = ((lengths - 1).clamp(min=0) // self._block_size).long()
        slots = common.block_table_tensor[:count].gather(1, last[:, None])[:, 0]
        return in_rows(
            common.query_start_loc_cpu[: count + 1].tolist(), self.starts, lengths, slots
        )


class _Builder(hooks.find(*hooks.BUILDER)):  # type: ignore[misc]
    _cudagraph_support = hooks.find(*hooks.GRAPHS)

    def __init__(self, *arguments: object, **named: object) -> None:  # abstract in vLLM
        super().__init__(*arguments, **named)

    def build(self, common_prefix_len: int, common_attn_metadata: object, **_: object) -> _Step:
        return _Step(common_attn_metadata, self.kv_cache_spec.block_size)


class _Unused:
    """Stands where an attention layer keeps its kernel, which `ops.served` calls for itself."""

    supports_quant_query_input = False

    def __init__(self, *_: object, **__: object) -> None:
        pass


class _Backend(hooks.find(*hooks.BACKEND)):  # type: ignore[misc]
    """It takes pages of any size, in which each head's tokens lie together."""

    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: _Unused)
    get_builder_cls = staticmethod(lambda: _Builder)
    supported_kv_cache_layouts = staticmethod(lambda: (hooks.find(*hooks.LAYOUT),))


class _StateBackend(_Backend):
    is_ssm = staticmethod(lambda: True)


class _Recurrent(nn.Module, hooks.find(*hooks.RECURRENT)):  # type: ignore[misc]
    """A layer that never runs, and to which vLLM gives the states of one."""

    mamba_type = hooks.find(*hooks.STATE_KIND)

    def __init__(self, name: str, states: tuple[State, ...], bytes_per_token: int) -> None:
        super().__init__()
        self.layer_name, self._states, self._per_token = name, states, bytes_per_token

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return tuple(state.shape for state in self._states)

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return tuple(state.dtype for state in self._states)

    def get_attn_backend(self) -> type:
        return _StateBackend

    def get_kv_cache_spec(self, config: VllmConfig) -> object:
        """vLLM would pad it to a page of keys as its own model has them."""
        page = config.cache_config.block_size * self._per_token
        config.cache_config.mamba_page_size_padded = page or None
        return super().get_kv_cache_spec(config)


class Caches:
    """The `Caches` of `engines.hosted`. Make it while `config` is vLLM's current one."""

    def __init__(self, layers: Layers, config: VllmConfig) -> None:
        self._attention = [
            hooks.find(*hooks.ATTENTION)(
                layer.heads, layer.key_width, layer.scale, head_size_v=layer.value_width,
                per_layer_sliding_window=layer.window or None, attn_backend=_Backend,
                prefix=f"model.layers.{i}.attn",
            )
            for i, layer in enumerate(layers.attention)
        ]  # fmt: skip
        per_token = max((layer.bytes_per_token() for layer in layers.attention), default=0)
        self._recurrent: list[Layer] = [
            _Recurrent(f"model.layers.{i}.mixer", states, per_token)
            for i, states in enumerate(layers.recurrent(), len(layers.attention))
        ]
        known = config.compilation_config.static_forward_context
        known.update({layer.layer_name: layer for layer in self._recurrent})
        if self._recurrent:
            _fit_pages_to_states(config, layers, per_token)

    def begin(self) -> None:
        """Forget what a warm-up has worked out, so that a graph holds that work too."""
        steps = _context().attn_metadata or {}
        for layer in self._recurrent if steps else ():
            vars(steps.get(layer.layer_name, self)).pop("rows", None)

    def pages(self, layer: int) -> Pages | None:
        own = self._attention[layer]
        if (step := (_context().attn_metadata or {}).get(own.layer_name)) is None:
            return None
        # A head's keys come before its values, so that reading the keys fetches nothing else.
        heads, size = own.kv_cache.view(*own.kv_cache.shape[:2], -1), own.kv_cache.shape[2]
        parts = heads.tensor_split([size * own.head_size], 2)
        keys, values = (part.unflatten(2, (size, -1)).transpose(1, 2) for part in parts)
        table, slots = step.common.block_table_tensor, step.common.slot_mapping
        sizes = step.common.max_seq_len, step.common.max_query_len == 1
        return Pages(keys, values, table, slots, step.starts, *sizes)

    def states(self, layer: int) -> States | None:
        own = self._recurrent[layer]
        step = (_context().attn_metadata or {}).get(own.layer_name)
        return None if step is None else States(own.kv_cache, step.rows)

    def outside_graphs(self, function: Function, *tensors: Tensor) -> None:
        _run(function, *tensors)

    def copiers(self) -> dict[object, tuple[Function, ...]]:
        """How vLLM moves a state to its next block, for prefix caching: whole."""
        count = min(len(layer.get_state_shape()) for layer in self._recurrent)
        return {_Recurrent.mamba_type: (hooks.find(*hooks.COPY_STATE),) * count}


@_between_graphs
def _run(function: Function, *tensors: Tensor) -> None:
    function(*tensors)


def _fit_pages_to_states(config: VllmConfig, layers: Layers, per_token: int) -> None:
    """Pages and states come from one pool, so a page must be large enough for a state."""
    model, cache = config.model_config, config.cache_config
    if not (model.is_hybrid or model.is_attention_free):
        raise CoverageError(f"vLLM does not know that {model.architecture} has recurrent layers")
    if len({len(states) for states in layers.recurrent()}) > 1:
        raise CoverageError("only some of its recurrent layers have a convolution")
    if per_token:
        largest = max(sum(state.bytes() for state in states) for states in layers.recurrent())
        unit = cache.block_size
        cache.block_size = -(-largest // (unit * per_token)) * unit
        cache.user_specified_block_size = True
