"""The ATen ops whose own kernels already give a token the same bits in any batch.

An op that is neither here nor in the table is a finding. `REASONS` only explains the common ones.
"""

import enum

from fxprecision.semantics import calls


class Safe(enum.Enum):
    MOVES = "it copies, picks or compares values, so a compiler cannot change them either"
    ROUNDS = "it treats every element alike, but a compiler would fuse it and round otherwise"


MOVES = calls.words(
    """_unsafe_view _unsafe_index _reshape_alias _local_scalar_dense alias_copy lift_fresh_copy
    clone copy cat stack repeat repeat_interleave roll flip tril triu diag_embed pixel_shuffle
    pixel_unshuffle upsample_nearest1d upsample_nearest2d upsample_nearest3d
    im2col constant_pad_nd reflection_pad1d replication_pad1d
    split_with_sizes_copy _chunk_cat _foreach_copy resize set squeeze unsqueeze t transpose
    detach as_strided embedding index index_select index_copy index_fill gather take
    select_scatter slice_scatter masked_fill masked_select masked_scatter where nonzero
    nonzero_static unsafe_split complex empty empty_strided empty_like new_empty
    new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full
    fill zero eye arange scalar_tensor eq ne lt le gt ge equal allclose isclose isnan isinf
    isneginf isposinf isin all any count_nonzero logical_and logical_or logical_not logical_xor
    bitwise_and bitwise_or bitwise_not bitwise_xor neg abs sign sgn floor ceil trunc round relu
    hardtanh threshold nan_to_num copysign clamp clamp_min clamp_max maximum minimum fmax fmin
    max min amax amin aminmax argmax argmin cummax cummin histc bincount bucketize searchsorted
    _unique2 unique_consecutive unique_dim _assert_async _assert_scalar _assert_tensor_metadata
    _has_compatible_shallow_copy_type sym_size sym_numel sym_stride sym_storage_offset
    sym_constrain_range_for_size is_same_size _fused_sdp_choice record_stream _pin_memory
    is_pinned"""
)
# Correctly rounded, or run by one routine for vectors and their tails. A loss only picks values.
ROUNDS = calls.words(
    """_to_copy sqrt reciprocal floor_divide remainder fmod leaky_relu polar linspace exp expm1 log
    log2 log10 log1p sin cos tan tanh erf erfc atan nll_loss_forward nll_loss2d_forward"""
)
# They move tensors between ranks, or do no work on values. Sites have rules of their own.
NAMESPACES = ("fxprecision", "prim", "profiler", "fsdp", "_dtensor")
# Higher-order ops that only run the functions which they are given.
TRANSPARENT = ("tag_activation_checkpoint", "autograd_function_apply")
_TRANSFERS = ("gather", "to_all", "toall", "broadcast", "wait", "send", "recv", "barrier", "wrap")

ACROSS_TOKENS = "it lets tokens compete, as routing with a capacity does"
RECURRENT = "it belongs to a recurrent layer, whose decoding and prefill are different algorithms"
FUSED = "it is a fused kernel, which has its own order of summation"
_QUANTISED = "it is a quantised matmul"
SUM_OF_RANKS = "it sums across ranks"
REASONS = {
    **dict.fromkeys(("cumprod", "logcumsumexp", "linalg_solve_triangular"), RECURRENT),
    **dict.fromkeys(("mkldnn_rnn_layer", "_cudnn_rnn", "associative_scan", "scan"), RECURRENT),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"), _QUANTISED),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm"), _QUANTISED),
    **dict.fromkeys(("_weight_int4pack_mm_for_cpu", "_dyn_quant_matmul_4bit"), _QUANTISED),
}


def judge_foreign(namespace: str, name: str) -> Safe | str:
    """Return the verdict on an op outside ATen."""
    if namespace in NAMESPACES:
        return Safe.MOVES
    if "c10d" in namespace:
        return Safe.MOVES if any(word in name for word in _TRANSFERS) else SUM_OF_RANKS
    return _QUANTISED if "quant" in namespace else REASONS.get(name, FUSED)
