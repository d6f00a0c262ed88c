"""The product that gives a side's gradient, with the adjoint of packing fused in."""

import triton
import triton.language as tl

from . import addressing, formulas, tiling
from .launch import kernel

# The pieces whose inputs are on their way while an earlier one is worked on.
_AHEAD = tl.constexpr(2)


@triton.jit
def unpack(
    product: tl.tensor,
    own_sum: tl.tensor,
    growth_sum: tl.tensor,
    boost: tl.tensor,
    source: tl.tensor,
    grad: tl.tensor,
    strides: tl.tuple,
    geometry: tl.tuple,
    first: tl.tensor,
    own: tl.tensor,
    own_count: tl.tensor,
    first_element: tl.tensor,
    vectors: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    centre: tl.tensor,
    activate: tl.constexpr,
    adjusted: tl.constexpr,
    centred: tl.constexpr,
    aligned: tl.constexpr,
    ragged: tl.constexpr,
    vector: tl.constexpr,
    across: tl.constexpr,
    halvings: tl.constexpr,
) -> None:
    """Turns a tile of pulls times rows into that tile of `grad`, for the patches `first + own`."""
    # Strips hold whole vectors of patches; this arithmetic shows the compiler that.
    corner = addressing.corners(first // across * across + own, geometry, across)
    present = own // across < own_count // across
    piece = tiling.pieces(product, halvings)
    span: tl.constexpr = product.shape[1] >> halvings
    loaded = ()
    for i in tl.static_range(len(piece) + _AHEAD):
        if i < len(piece):
            element = first_element + tl.arange(i * span, (i + 1) * span)
            place = addressing.places(element, geometry, vector)
            within = present[:, None] & (element // vector < vectors)[None, :]
            if ragged:
                within = addressing.inside(corner, place, geometry, within)
            x = addressing.pointers(source, strides[0], corner, place, vector, across, aligned & 1)
            loaded = loaded + ((tl.load(x, within), place, within),)
        if i >= _AHEAD:
            values, where, mask = loaded[i - _AHEAD]
            row, slope = formulas.encode(values, gain, offset, activate, adjusted)
            grad_row = piece[i - _AHEAD] + own_sum[:, None] * row
            if centred:
                grad_row += formulas.constant(centre, grad_row) * growth_sum[:, None]
            if boost is not None:
                grad_row *= 1.0 / tl.load(boost)
            out = addressing.pointers(grad, strides[1], corner, where, vector, across, aligned >> 1)
            tl.store(out, (grad_row * slope).to(grad.dtype.element_ty), mask)


@triton.jit
def _total(
    sums: tl.tensor, present: tl.tensor, parts: tl.tensor, stride: tl.tensor, most: tl.constexpr
) -> tl.tensor:
    part = tl.arange(0, most)[:, None]
    return tl.sum(tl.load(sums[None, :] + part * stride, present[None, :] & (part < parts), 0), 0)


@kernel("pulls", "rows", "source", "grad")
def project(
    pulls: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    boost: tl.tensor,
    source: tl.tensor,
    grad: tl.tensor,
    strides: tl.tuple,
    geometry: tl.tuple,
    first: tl.int32,
    item_patches: tl.int32,
    items: tl.int32,
    own_count: tl.int32,
    other_count: tl.int32,
    parts: tl.int32,
    vectors: tl.int32,
    width_16: tl.int32,
    rows_item_stride: tl.int64,
    gain: tl.float64,
    offset: tl.float64,
    centre: tl.float64,
    activate: tl.constexpr,
    adjusted: tl.constexpr,
    centred: tl.constexpr,
    transposed: tl.constexpr,
    most_parts: tl.constexpr,
    aligned: tl.constexpr,
    ragged: tl.constexpr,
    vector: tl.constexpr,
    across: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    halvings: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """See `Projection`. The pulls are `transposed` for the queries."""
    # Neighbouring blocks share their stretch of the rows, which is the operand that misses cache.
    column, down, item = tiling.tile(width_16 * 16, own_count, width, height)
    own, element = down * height + tl.arange(0, height), column * width + tl.arange(0, width)
    along = tl.arange(0, depth)
    own_padded, other_padded = tl.cdiv(own_count, 16) * 16, tl.cdiv(other_count, 16) * 16
    if transposed:
        left = pulls + (item * other_count + along)[None, :] * own_padded + own[:, None]
        left_step, own_bound, other_bound = depth * own_padded, own_padded, other_count
    else:
        left = pulls + (item * own_count + own)[:, None] * other_padded + along[None, :]
        left_step, own_bound, other_bound = depth, own_count, other_padded
    length = width_16.to(tl.int64) * 16
    right = (
        tiling.item_rows(rows, item, rows_item_stride) + along[:, None] * length + element[None, :]
    )
    product = tiling.accumulator(rows, height, width)
    for done in range(0, other_count, depth):
        a = tl.load(left, (own < own_bound)[:, None] & (along < other_bound - done)[None, :], 0)
        b = tl.load(right, (along < other_count - done)[:, None] & (element < length)[None, :], 0)
        product = tl.dot(a, b, product, input_precision=precision, out_dtype=product.dtype)
        left += left_step
        right += depth * length

    kind_stride = items.to(tl.int64) * own_count
    sums += item * own_count + own
    own_sum = _total(sums, own < own_count, parts, (1 + centred) * kind_stride, most_parts)
    growth_sum = own_sum
    if centred:
        growth_sum = _total(sums + kind_stride, own < own_count, parts, 2 * kind_stride, most_parts)
    unpack(
        product, own_sum, growth_sum, boost, source, grad, strides, geometry,
        first + item.to(tl.int32) * item_patches, own, own_count, column * width, vectors,
        gain, offset, centre, activate, adjusted, centred, aligned, ragged, vector, across,
        halvings,
    )  # fmt: skip
