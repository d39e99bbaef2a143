"""Having SGLang allocate a hosted model's keys, values and states, and reading its batches."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from fxprecision.aliases import Function
from fxprecision.engines.hosted.caches import Layers, States, in_rows
from fxprecision.engines.sglang import hooks
from fxprecision.errors import CoverageError
from fxprecision.kernels.body.pages import Pages

Runner = Any  # SGLang's `ModelRunner`
Batch = Any  # and its `ForwardBatch`


class Backend(hooks.find(*hooks.BACKEND)):  # type: ignore[misc]
    """It prepares nothing: a pass reads the batch's own tensors, which a CUDA graph keeps."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pass

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1


class Caches:
    """The `Caches` of `engines.hosted`. Make it before SGLang sizes its pools."""

    def __init__(self, layers: Layers, runner: Runner) -> None:
        self._layers, self._runner, config = layers, runner, runner.model_config
        hybrid = hooks.find(*hooks.HYBRID)(config)
        everything = range(max(config.num_hidden_layers, config.num_attention_layers))
        self._attending = list(hybrid.full_attention_layer_ids if hybrid else everything)
        self._recurring = len(hybrid.mamba2_cache_params.layers) if hybrid else 0
        recurrent = layers.recurrent()
        if len(layers.attention) > len(self._attending) or len(recurrent) != self._recurring:
            raise CoverageError("SGLang knows of other layers in this model than transformers runs")
        if layers.attention:  # every layer gets room for the largest
            heads, config.head_dim, config.v_head_dim = map(
                max, zip(*(a[:3] for a in layers.attention), strict=True)
            )
            config.get_num_kv_heads = lambda *_, **__: heads
            config.attention_arch, runner.use_mla_backend = type(config.attention_arch).MHA, False
        if recurrent:
            _fit_states(hybrid, layers)

    def begin(self, batch: Batch) -> None:
        """Work out what all layers share."""
        pool, count = self._runner.req_to_token_pool, batch.batch_size
        self._decodes, self._slots = batch.forward_mode.is_decode(), batch.out_cache_loc.long()
        if self._decodes:
            counts, self._starts = (
                [1] * count,
                torch.arange(count + 1, device=self._slots.device).int(),
            )
        else:
            counts = batch.extend_seq_lens_cpu
            self._starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0)).int()
        # A graph is replayed for any lengths.
        known = batch.seq_lens_cpu is not None and not hooks.find(*hooks.CAPTURING)()
        self._longest = int(batch.seq_lens_cpu.max()) if known else pool.req_to_token.shape[1]
        self._table = pool.req_to_token[:, : self._longest][batch.req_pool_indices]
        if self._recurring:
            slots = pool.get_mamba_indices(batch.req_pool_indices)
            slots = slots * (self._slots != 0) if self._decodes else slots  # padding has slot 0
            self._rows = in_rows(
                [0, *itertools.accumulate(counts)], self._starts, batch.seq_lens, slots
            )

    def pages(self, layer: int) -> Pages:
        """SGLang gives out single tokens, so each is a page."""
        own = self._layers.attention[layer]
        held = self._runner.token_to_kv_pool.layer_router.read(self._attending[layer])
        keys = held.key()[:, None, : own.heads, : own.key_width]
        values = held.value()[:, None, : own.heads, : own.value_width]
        sizes = self._longest, self._decodes
        return Pages(keys, values, self._table, self._slots, self._starts, *sizes)

    def states(self, layer: int) -> States:
        held = self._runner.token_to_kv_pool_allocator.state.pool.mamba2_layer_cache(layer)
        pools = [held.temporal] * bool(self._layers.scans) + held.conv[
            : len(self._layers.convolutions)
        ]
        return States(tuple(pools), self._rows)

    def outside_graphs(self, function: Function, *tensors: Tensor) -> None:
        function(*tensors)  # only decoding is captured


def _fit_states(hybrid: Any, layers: Layers) -> None:
    """SGLang takes the states' shapes from its config, in which each rank has a share of them."""
    if len(set(layers.recurrent())) > 1:
        raise CoverageError("its recurrent layers differ in size")
    params = hybrid.mamba2_cache_params
    shape, dtype = params.shape, params.dtype
    for state in layers.scans[:1]:
        shape, dtype = (
            dataclasses.replace(shape, temporal=state.shape),
            dataclasses.replace(dtype, temporal=state.dtype),
        )
    for state in layers.convolutions[:1]:
        shape, dtype = (
            dataclasses.replace(shape, conv=[state.shape]),
            dataclasses.replace(dtype, conv=state.dtype),
        )
    type(hybrid).mamba2_cache_params = dataclasses.replace(params, shape=shape, dtype=dtype)
