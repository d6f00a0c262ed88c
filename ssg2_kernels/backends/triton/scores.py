"""The Gram product with the Tanimoto epilogue, or its adjoint, fused in.

A strip's `sizes` are its patches, then the item strides of its rows, statistics and factors.
`statistics` are the keys' and the queries' squares, then their lifts. `even` divides the number of
queries, which allows wide accesses to a matrix.
"""

import triton
import triton.language as tl

from . import formulas, tiling
from .launch import integers, kernel


@triton.jit
def _gram(
    keys: tl.tensor,
    queries: tl.tensor,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    item: tl.tensor,
    key: tl.tensor,
    query: tl.tensor,
    row_length: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """The dot products of some keys and queries, over the elements from `start` to `stop`."""
    along = tl.arange(0, depth)
    # Rows past the end repeat the last one, which saves a mask; the epilogue drops them.
    left = tiling.item_rows(keys, item, key_sizes[1]) + along[None, :]
    left += tl.minimum(key, key_sizes[0] - 1).to(tl.int64)[:, None] * row_length
    right = tiling.item_rows(queries, item, query_sizes[1]) + along[:, None]
    right += tl.minimum(query, query_sizes[0] - 1).to(tl.int64)[None, :] * row_length
    total = tiling.accumulator(keys, key.shape[0], query.shape[0])
    for done in range(start, stop, depth):
        done = tl.multiple_of(done, 16)
        a = tl.load(left + done, along[None, :] < stop - done, 0)
        b = tl.load(right + done, along[:, None] < stop - done, 0)
        total = tl.dot(a, b, total, input_precision=precision, out_dtype=total.dtype)
    return total


@triton.jit
def _dots(
    keys: tl.tensor,
    queries: tl.tensor,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    dots: tl.tensor,
    parts: tl.tensor,
    items: tl.tensor,
    width_16: tl.tensor,
    item: tl.tensor,
    first_key: tl.tensor,
    query: tl.tensor,
    even: tl.constexpr,
    height: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """A tile's dot products: the sum of the partial `dots`, or without them from the rows."""
    key = first_key + tl.arange(0, height)
    if dots is None:
        length = width_16 * 16
        total = _gram(
            keys, queries, key_sizes, query_sizes, item, key, query,
            length, 0, length, depth, precision,
        )  # fmt: skip
    else:
        key_count, query_count = key_sizes[0], query_sizes[0] // even * even
        present = (key < key_count)[:, None] & (query < query_count)[None, :]
        source = tiling.matrix_tile(dots, item * key_count + first_key, query_count, height, query)
        total = tl.load(source, present, 0)
        for _ in tl.range(1, parts, loop_unroll_factor=4):
            source += items.to(tl.int64) * key_count * query_count
            total += tl.load(source, present, 0)
    return total


@triton.jit
def factors(values: tl.tensor, sizes: tl.tuple, item: tl.tensor, patch: tl.tensor) -> tl.tensor:
    """Some patches' factors: one if there are no `values`, and zero past the end."""
    if values is None:
        result = (patch < sizes[0]).to(tl.float32)
    else:
        result = tl.load(values + item * sizes[3] + patch, patch < sizes[0], 0)
    return result


@triton.jit
def tile_tanimoto(
    dot: tl.tensor,
    statistics: tl.tuple,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    alpha: tl.tensor,
    smooth: tl.tensor,
    item: tl.tensor,
    key: tl.tensor,
    query: tl.tensor,
    stored: tl.constexpr,
) -> tl.tuple:
    """Patches past the end get a nonzero norm, which keeps their entries finite."""
    keys, queries = key < key_sizes[0], query < query_sizes[0]
    key_start, query_start = item * key_sizes[2], item * query_sizes[2]
    key_squares = tl.load(statistics[0] + key_start + key, keys, 1)
    key_lifts = tl.load(statistics[2] + key_start + key, keys, 0) + formulas.constant(smooth, dot)
    squares = (
        key_squares[:, None] + tl.load(statistics[1] + query_start + query, queries, 1)[None, :]
    )
    lifts = key_lifts[:, None] + tl.load(statistics[3] + query_start + query, queries, 0)[None, :]
    return formulas.tanimoto(dot, squares, lifts, formulas.constant(alpha, dot), stored)


@kernel("keys", "queries", "dots")
def split_gram(
    keys: tl.tensor,
    queries: tl.tensor,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    dots: tl.tensor,
    items: tl.int32,
    width_16: tl.int32,
    part_16: tl.int32,
    even: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    halvings: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Partial dot products over stretches of the rows, for too few tiles to fill the chip."""
    key_sizes, query_sizes = integers(key_sizes), integers(query_sizes)
    key_count, query_count = key_sizes[0], query_sizes[0] // even * even
    down, across, layer = tiling.tile(key_count, query_count, height, width)
    key, start = down * height + tl.arange(0, height), (layer // items).to(tl.int32) * part_16 * 16
    whole = _gram(
        keys, queries, key_sizes, query_sizes, layer % items, key,
        across * width + tl.arange(0, width), width_16 * 16,
        start, tl.minimum(start + part_16 * 16, width_16 * 16), depth, precision,
    )  # fmt: skip
    dot = tiling.pieces(whole, halvings)
    for i in tl.static_range(len(dot)):
        query = across * width + tl.arange(i * (width >> halvings), (i + 1) * (width >> halvings))
        row = layer * key_count + down * height
        present = (key < key_count)[:, None] & (query < query_count)[None, :]
        tl.store(tiling.matrix_tile(dots, row, query_count, height, query), dot[i], present)


@kernel("keys", "queries", "dots", "gram", "matrix")
def compare(
    keys: tl.tensor,
    queries: tl.tensor,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    statistics: tl.tuple,
    query_factors: tl.tensor,
    dots: tl.tensor,
    gram: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    matrix: tl.tensor,
    parts: tl.int32,
    items: tl.int32,
    width_16: tl.int32,
    alpha: tl.float64,
    smooth: tl.float64,
    scale: tl.float64,
    stored: tl.constexpr,
    even: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    halvings: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """The similarities as a `matrix`, or each tile column's part of the `gates`."""
    key_sizes, query_sizes = integers(key_sizes), integers(query_sizes)
    key_count, query_count = key_sizes[0], query_sizes[0] // even * even
    down, across, item = tiling.tile(key_count, query_count, height, width)
    key, row = down * height + tl.arange(0, height), item * key_count + down * height
    whole = _dots(
        keys, queries, key_sizes, query_sizes, dots, parts, items, width_16, item, down * height,
        across * width + tl.arange(0, width), even, height, depth, precision,
    )  # fmt: skip
    dot = tiling.pieces(whole, halvings)
    weighted = tl.zeros((height,), whole.dtype)
    for i in tl.static_range(len(dot)):
        query = across * width + tl.arange(i * (width >> halvings), (i + 1) * (width >> halvings))
        present = (key < key_count)[:, None] & (query < query_count)[None, :]
        if gram is not None:
            tl.store(tiling.matrix_tile(gram, row, query_count, height, query), dot[i], present)
        value = tile_tanimoto(
            dot[i], statistics, key_sizes, query_sizes, alpha, smooth, item, key, query, stored
        )[0]
        if matrix is not None:
            target = tiling.matrix_tile(matrix, row, query_count, height, query)
            tl.store(target, value.to(stored), present)
        weighted += tl.sum(value * factors(query_factors, query_sizes, item, query)[None, :], 1)
        # Without this the compiler loads all pieces' statistics first, and spills.
        tl.debug_barrier()
    if gates is not None:
        gate = formulas.constant(scale, weighted) * weighted
        if bias is not None:
            gate += tl.load(bias, across == 0, 0)
        tl.store(gates + (across * items + item) * key_count + key, gate, key < key_count)


@kernel("keys", "queries", "dots", "pulls")
def slopes(
    keys: tl.tensor,
    queries: tl.tensor,
    key_sizes: tl.tuple,
    query_sizes: tl.tuple,
    statistics: tl.tuple,
    key_factors: tl.tensor,
    query_factors: tl.tensor,
    dots: tl.tensor,
    upstream: tl.tensor,
    upstream_strides: tl.tuple,
    pulls: tl.tensor,
    key_sums: tl.tensor,
    query_sums: tl.tensor,
    weight_sums: tl.tensor,
    boost: tl.tensor,
    parts: tl.int32,
    items: tl.int32,
    width_16: tl.int32,
    alpha: tl.float64,
    smooth: tl.float64,
    scale: tl.float64,
    centred: tl.constexpr,
    stored: tl.constexpr,
    even: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    halvings: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """See `Slopes`."""
    key_sizes, query_sizes = integers(key_sizes), integers(query_sizes)
    key_count, query_count = key_sizes[0], query_sizes[0]
    down, across, item = tiling.tile(key_count, query_count, height, width)
    key, row = down * height + tl.arange(0, height), item * key_count + down * height
    whole = _dots(
        keys, queries, key_sizes, query_sizes, dots, parts, items, width_16, item, down * height,
        across * width + tl.arange(0, width), even, height, depth, precision,
    )  # fmt: skip
    dot = tiling.pieces(whole, halvings)
    grad_gates = factors(key_factors, key_sizes, item, key)[:, None]
    gain = formulas.constant(scale, whole)
    if boost is not None:
        gain *= tl.load(boost)
    planes = items.to(tl.int64)
    key_own = tl.zeros((height,), whole.dtype)
    key_growth = key_own
    for i in tl.static_range(len(dot)):
        query = across * width + tl.arange(i * (width >> halvings), (i + 1) * (width >> halvings))
        value, hold, growth = tile_tanimoto(
            dot[i], statistics, key_sizes, query_sizes, alpha, smooth, item, key, query, stored
        )
        if pulls is not None:
            if upstream is None:
                weights = factors(query_factors, query_sizes, item, query)
                factor = gain * grad_gates * weights[None, :]
            else:
                item_stride, key_stride = integers(upstream_strides)
                source = upstream + item * item_stride + key.to(tl.int64)[:, None] * key_stride
                present = (key < key_count)[:, None] & (query < query_count)[None, :]
                factor = gain * formulas.widen(tl.load(source + query[None, :], present, 0))
            rounded, own, growth = formulas.pulls(factor, value, hold, growth, stored)
            padded = tl.cdiv(query_count, 16) * 16
            room = (key < key_count)[:, None] & (query < padded)[None, :]
            tl.store(tiling.matrix_tile(pulls, row, padded, height, query), rounded, room)
            key_own += tl.sum(own, 1)
            if centred:
                key_growth += tl.sum(growth, 1)
            if query_sums is not None:
                target = query_sums + (down * (1 + centred) * planes + item) * query_count + query
                if weight_sums is not None:
                    # Sums down the columns cross warps, so two share the barriers.
                    query_own, weight_sum = tl.sum(tl.join(own, value * grad_gates), 0).split()
                else:
                    query_own = tl.sum(own, 0)
                tl.store(target, query_own, query < query_count)
                if centred:
                    tl.store(target + planes * query_count, tl.sum(growth, 0), query < query_count)
        if weight_sums is not None:
            if query_sums is None:
                weight_sum = tl.sum(value * grad_gates, 0)
            target = weight_sums + (down * planes + item) * query_count + query
            tl.store(target, weight_sum, query < query_count)
    if key_sums is not None:
        key_sums += (across * (1 + centred) * planes + item) * key_count + key
        tl.store(key_sums, key_own, key < key_count)
        if centred:
            tl.store(key_sums + planes * key_count, key_growth, key < key_count)
