"""From a tile of a tensor's patches to their rows, and from the rows' gradient back."""

import triton
import triton.language as tl

from . import addressing, formulas


@triton.jit
def read(
    source: tl.tensor,
    strides: tl.tuple,
    geometry: tl.tuple,
    corner: tl.tuple,
    present: tl.tensor,
    element: tl.tensor,
    vectors: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    centre: tl.tensor,
    activate: tl.constexpr,
    adjusted: tl.constexpr,
    aligned: tl.constexpr,
    ragged: tl.constexpr,
    vector: tl.constexpr,
    across: tl.constexpr,
    anchor: tl.tensor = None,
) -> tl.tuple:
    """Wide rows, which are zero past their end, their slopes, and the terms of their lifts.

    They are computed in the register layout of `anchor`, a mask that is all true.
    """
    place, within, counted = addressing.locate(
        corner, present, element, geometry, vectors, vector, ragged
    )
    x = addressing.pointers(source, strides, corner, place, vector, across, aligned)
    x = tl.load(x, within, 0)
    if anchor is not None:
        x = tl.where(anchor, x, tl.zeros_like(x))
    row, slope = formulas.encode(x, gain, offset, activate, adjusted)
    taken = formulas.constant(centre, row)
    if ragged:
        row = tl.where(within, row, -taken)
    if ragged or adjusted:  # Otherwise what was not loaded is zero already.
        row = tl.where(counted, row, 0.0)
    return row, slope, tl.where(counted, taken * (row + 0.5 * taken), 0.0)


@triton.jit
def own_sums(
    sums: tl.tensor,
    parts: tl.tensor,
    items: tl.tensor,
    item: tl.tensor,
    own: tl.tensor,
    own_count: tl.tensor,
    centred: tl.constexpr,
    most_parts: tl.constexpr,
) -> tl.tuple:
    """The totals of some patches' partial sums in `Slopes`."""
    part, kind_stride = tl.arange(0, most_parts)[:, None], items.to(tl.int64) * own_count
    source = sums + (item * own_count + own)[None, :] + part * (1 + centred) * kind_stride
    present = (own < own_count)[None, :] & (part < parts)
    totals = ()
    for kind in tl.static_range(1 + centred):
        totals = totals + (tl.sum(tl.load(source + kind * kind_stride, present, 0), 0),)
    return totals


@triton.jit
def gradient(
    product: tl.tensor,
    row: tl.tensor,
    slope: tl.tensor,
    sums: tl.tuple,
    centre: tl.tensor,
    boost: tl.tensor,
) -> tl.tensor:
    """The gradient of the elements behind `row`, from the pulls' product with the other rows."""
    grad_row = product + sums[0][:, None] * row
    if len(sums) > 1:
        grad_row += formulas.constant(centre, grad_row) * sums[1][:, None]
    if boost is not None:
        grad_row *= 1.0 / tl.load(boost)
    return grad_row * slope
