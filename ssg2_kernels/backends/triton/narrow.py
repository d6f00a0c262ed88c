"""The attention's scores for rows so short that a tile holds them whole.

Nothing P×P reaches memory: a block keeps some patches of its own side and runs over all of the
other side's. The arguments are those of `scores.py`, with the own side in the keys' place.
"""

import triton
import triton.language as tl

from . import formulas, gradient, scores, tiling
from .launch import integers, kernel


@triton.jit
def _rows(
    rows: tl.tensor,
    sizes: tl.tuple,
    width_16: tl.tensor,
    item: tl.tensor,
    patch: tl.tensor,
    depth: tl.constexpr,
) -> tl.tensor:
    """Rows past the end repeat the last one."""
    element = tl.arange(0, depth)[None, :]
    start = tl.minimum(patch, sizes[0] - 1)[:, None] * width_16 * 16
    return tl.load(
        tiling.item_rows(rows, item, sizes[1]) + start + element, element < width_16 * 16, 0
    )


@kernel("keys", "queries")
def narrow_gates(
    keys: tl.tensor,
    queries: tl.tensor,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    statistics: tl.tuple,
    query_factors: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    width_16: tl.int32,
    alpha: tl.float64,
    smooth: tl.float64,
    scale: tl.float64,
    stored: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    key_sizes, query_sizes = integers(key_sizes), integers(query_sizes)
    down, _, item = tiling.tile(key_sizes[0], width, height, width)
    key = down * height + tl.arange(0, height)
    own = _rows(keys, key_sizes, width_16, item, key, depth)
    weighted = tiling.accumulator(keys, height, width)
    for done in range(0, query_sizes[0], width):
        query = done + tl.arange(0, width)
        other = _rows(queries, query_sizes, width_16, item, query, depth)
        dot = tl.dot(own, other.trans(), input_precision=precision, out_dtype=weighted.dtype)
        value = scores.tile_tanimoto(
            dot, statistics, key_sizes, query_sizes, alpha, smooth, item, key, query, stored
        )[0]
        weighted += value * scores.factors(query_factors, query_sizes, item, query)[None, :]
    gate = formulas.constant(scale, weighted) * tl.sum(weighted, 1)
    if bias is not None:
        gate += tl.load(bias)
    tl.store(gates + item * key_sizes[0] + key, gate, key < key_sizes[0])


@kernel("keys", "queries", "source", "grad")
def narrow_gradient(
    keys: tl.tensor,
    queries: tl.tensor,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    statistics: tl.tuple,
    key_factors: tl.tensor,
    query_factors: tl.tensor,
    weight_sums: tl.tensor,
    boost: tl.tensor,
    source: tl.tensor,
    grad: tl.tensor,
    strides: tl.tuple,
    geometry: tl.tuple,
    vectors: tl.int32,
    width_16: tl.int32,
    alpha: tl.float64,
    smooth: tl.float64,
    scale: tl.float64,
    gain: tl.float64,
    offset: tl.float64,
    centre: tl.float64,
    activate: tl.constexpr,
    adjusted: tl.constexpr,
    centred: tl.constexpr,
    aligned: tl.constexpr,
    ragged: tl.constexpr,
    vector: tl.constexpr,
    across: tl.constexpr,
    stored: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    halvings: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """The own side's `grad`, and for each item the gradient of its factors, `weight_sums`."""
    key_sizes, query_sizes = integers(key_sizes), integers(query_sizes)
    down, _, item = tiling.tile(key_sizes[0], width, height, width)
    key = down * height + tl.arange(0, height)
    own = _rows(keys, key_sizes, width_16, item, key, depth)
    product = tiling.accumulator(keys, height, depth)
    own_sum = tl.zeros((height,), product.dtype)
    growth_sum, weight_sum = own_sum, own_sum
    own_factors = formulas.constant(scale, product) * scores.factors(
        key_factors, key_sizes, item, key
    )
    if boost is not None:
        own_factors *= tl.load(boost)
    for done in range(0, query_sizes[0], width):
        query = done + tl.arange(0, width)
        other = _rows(queries, query_sizes, width_16, item, query, depth)
        dot = tl.dot(own, other.trans(), input_precision=precision, out_dtype=product.dtype)
        value, hold, growth = scores.tile_tanimoto(
            dot, statistics, key_sizes, query_sizes, alpha, smooth, item, key, query, stored
        )
        other_factors = scores.factors(query_factors, query_sizes, item, query)[None, :]
        if weight_sums is not None:
            weight_sum += tl.sum(value * other_factors, 1)
        if grad is not None:
            factor = own_factors[:, None] * other_factors
            pulls, held, grown = formulas.pulls(factor, value, hold, growth, stored)
            product = tl.dot(pulls, other, product, input_precision=precision, out_dtype=dot.dtype)
            own_sum += tl.sum(held, 1)
            if centred:
                growth_sum += tl.sum(grown, 1)
    if weight_sums is not None:
        tl.store(weight_sums + item * key_sizes[0] + key, weight_sum, key < key_sizes[0])
    if grad is not None:
        gradient.unpack(
            product, own_sum, growth_sum, boost, source, grad, strides, geometry,
            item.to(tl.int32) * key_sizes[0], key, key_sizes[0], 0, vectors, gain, offset, centre,
            activate, adjusted, centred, aligned, ragged, vector, across, halvings,
        )  # fmt: skip
