"""The products of few patches, which read the tensors themselves, so that no rows are stored.

Few patches make a product cheaper than a pass over its rows. A block takes `steps` tiles of `depth`
elements of its patches. The tuples run over the keys and the queries.
"""

import triton
import triton.language as tl

from . import addressing, formulas, rows, tiling
from .launch import integers, kernel


@triton.jit
def _patches(
    item: tl.tensor, patch: tl.tensor, count: tl.tensor, geometry: tl.tuple, across: tl.constexpr
) -> tl.tuple:
    """Their corners, and which of them exist. An item holds whole vectors of patches."""
    first = item.to(tl.int32) * (count // across) * across
    return addressing.corners(first + patch, geometry, across), patch // across < count // across


@triton.jit
def _anchor(height: tl.constexpr, depth: tl.constexpr) -> tl.tensor:
    """A mask that is all true, in a product's register layout, which it passes on to its users.

    Rows that are used in two layouts would otherwise be computed twice.
    """
    nothing = tl.dot(tl.zeros((height, 16), tl.float16), tl.zeros((16, depth), tl.float16))
    return tl.sum(nothing, 1)[:, None] == 0


@kernel("dots")
def direct_gram(
    sources: tl.tuple,
    strides: tl.tuple,
    geometries: tl.tuple,
    counts: tl.tuple,
    dots: tl.tensor,
    squares: tl.tuple,
    lifts: tl.tuple,
    part_stride: tl.int64,
    items: tl.int32,
    vectors: tl.int32,
    steps: tl.int32,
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
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    pipelined: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Each stretch's part of the dot products and of the statistics."""
    stored: tl.constexpr = sources[0].dtype.element_ty
    counts = integers(counts)
    down, along, layer = tiling.tile(counts[0], counts[1], height, width)
    item, part = layer % items, (layer // items).to(tl.int32)
    patch = down * height + tl.arange(0, height), along * width + tl.arange(0, width)
    patches, square_sums = (), ()
    for side in tl.static_range(2):
        patches = patches + (_patches(item, patch[side], counts[side], geometries[side], across),)
        zeros = formulas.widen(tl.zeros(patch[side].shape, stored))
        square_sums = square_sums + (zeros,)
    anchor = _anchor(height, depth)
    lift_sums, total = square_sums, tiling.accumulator(sources[0], height, width)
    for step in tl.range(steps, num_stages=pipelined):
        element = (part * steps + step) * depth + tl.arange(0, depth)
        operands, more_squares, more_lifts = (), (), ()
        for side in tl.static_range(2):
            corner, present = patches[side]
            row, _, lift = rows.read(
                sources[side], strides[side], geometries[side], corner, present, element, vectors,
                gain, offset, centre, activate, adjusted, aligned >> side & 1, ragged, vector,
                across, anchor if side == 0 else None,
            )  # fmt: skip
            operands = operands + (row.to(stored),)
            more_squares = more_squares + (square_sums[side] + tl.sum(row * row, 1),)
            more_lifts = more_lifts + (lift_sums[side] + tl.sum(lift, 1),)
        square_sums = more_squares
        if centred:
            lift_sums = more_lifts
        keys, queries = operands
        total = tl.dot(keys, queries.trans(), total, precision, out_dtype=total.dtype)

    start = part * part_stride
    target = tiling.matrix_tile(
        dots + start, item * counts[0] + down * height, counts[1], height, patch[1]
    )
    tl.store(target, total, patches[0][1][:, None] & patches[1][1][None, :])
    for side in tl.static_range(2):
        index = start + item * counts[side] + patch[side]
        first = patches[side][1] & ((along, down)[side] == 0)
        tl.store(squares[side] + index, square_sums[side], first)
        tl.store(lifts[side] + index, lift_sums[side], first)


@kernel("pulls")
def direct_gradients(
    pulls: tl.tensor,
    sources: tl.tuple,
    grads: tl.tuple,
    strides: tl.tuple,
    geometries: tl.tuple,
    counts: tl.tuple,
    sums: tl.tuple,
    parts: tl.tuple,
    boost: tl.tensor,
    items: tl.int32,
    vectors: tl.int32,
    steps: tl.int32,
    gain: tl.float64,
    offset: tl.float64,
    centre: tl.float64,
    activate: tl.constexpr,
    adjusted: tl.constexpr,
    centred: tl.constexpr,
    most_parts: tl.constexpr,
    aligned: tl.constexpr,
    ragged: tl.constexpr,
    vector: tl.constexpr,
    across: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    pipelined: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """A block holds all of an item's pulls, and fills a stretch of both sides' gradients.

    `strides` and the bits of `aligned` run over the sources and then the gradients.
    """
    stored: tl.constexpr = sources[0].dtype.element_ty
    counts, parts = integers(counts), integers(parts)
    item, part = (tl.program_id(0) % items).to(tl.int64), tl.program_id(0) // items
    patch = tl.arange(0, height), tl.arange(0, width)
    padded = tl.cdiv(counts[1], 16) * 16
    held = tl.load(
        tiling.matrix_tile(pulls, item * counts[0], padded, height, patch[1]),
        (patch[0] < counts[0])[:, None] & (patch[1] < padded)[None, :],
        0,
    )
    patches, own, anchors = (), (), (_anchor(height, depth), _anchor(width, depth))
    for side in tl.static_range(2):
        patches = patches + (_patches(item, patch[side], counts[side], geometries[side], across),)
        totals = rows.own_sums(
            sums[side], parts[side], items, item, patch[side], counts[side], centred, most_parts
        )
        own = own + (totals,)
    for step in tl.range(steps, num_stages=pipelined):
        element = (part * steps + step) * depth + tl.arange(0, depth)
        encoded = ()
        for side in tl.static_range(2):
            corner, present = patches[side]
            encoded = encoded + (rows.read(
                sources[side], strides[side], geometries[side], corner, present, element, vectors,
                gain, offset, centre, activate, adjusted, aligned >> side & 1, ragged, vector,
                across, anchors[side],
            ),)  # fmt: skip
        for side in tl.static_range(2):
            corner, present = patches[side]
            row, slope, _ = encoded[side]
            left = held if side == 0 else held.trans()
            other = encoded[1 - side][0].to(stored)
            product = tl.dot(left, other, input_precision=precision, out_dtype=row.dtype)
            grad = rows.gradient(product, row, slope, own[side], centre, boost)
            place, within, _ = addressing.locate(
                corner, present, element, geometries[side], vectors, vector, ragged
            )
            target = addressing.pointers(
                grads[side], strides[2 + side], corner, place, vector, across,
                aligned >> 2 + side & 1,
            )  # fmt: skip
            tl.store(target, grad.to(stored), within)
