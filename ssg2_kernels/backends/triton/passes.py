"""The kernels that make one pass over patches: a walk, and packing.

A block takes `group` patches, and `steps` tiles of `span` elements of each: one segment.
"""

import triton
import triton.language as tl

from . import addressing, formulas
from .launch import integers, kernel


@triton.jit
def _share(block: tl.tensor, cut: tl.tuple, group: tl.constexpr, across: tl.constexpr) -> tl.tuple:
    """A block's patches, which of them exist, and its segment. Neighbours cover adjacent memory."""
    patches, neighbours, segments = cut
    first = (block // neighbours // segments * neighbours + block % neighbours) * group
    patch = first + tl.arange(0, group)
    return patch, patch // across < patches // across, block // neighbours % segments


@kernel("mask")
def walk(
    inputs: tl.tuple,
    outputs: tl.tuple,
    mask: tl.tensor,
    coefficients: tl.tuple,
    sums: tl.tuple,
    strides: tl.tuple,
    coefficient_steps: tl.tuple,
    geometry: tl.tuple,
    cut: tl.tuple,
    sums_stride: tl.int64,
    vectors: tl.int32,
    steps: tl.int32,
    scalar_0: tl.float64,
    scalar_1: tl.float64,
    formula: tl.constexpr,
    wanted: tl.constexpr,
    aligned: tl.constexpr,
    ragged: tl.constexpr,
    vector: tl.constexpr,
    across: tl.constexpr,
    group: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """`strides` and the bits of `aligned` run over the inputs, the outputs and any mask.

    `wanted` has a bit for each output.
    """
    stored: tl.constexpr = inputs[0].dtype.element_ty
    first_output: tl.constexpr = len(inputs)
    last: tl.constexpr = len(inputs) + len(outputs)
    zeros = formulas.widen(tl.zeros((group, span), stored))
    patch, present, segment = _share(tl.program_id(0), integers(cut), group, across)
    corner = addressing.corners(patch, geometry, across)
    scalar = (formulas.constant(scalar_0, zeros), formulas.constant(scalar_1, zeros))
    coefficient = ()
    for i in tl.static_range(len(coefficients)):
        at = coefficients[i] + patch * integers(coefficient_steps)[i]
        coefficient = coefficient + (tl.load(at[:, None], present[:, None], 0),)
    totals = ()
    for _ in tl.static_range(len(sums)):
        totals = totals + (zeros,)

    for step in range(steps):
        element = (segment * steps + step) * span + tl.arange(0, span)
        place = addressing.places(element, geometry, vector)
        within = present[:, None] & (element // vector < vectors)[None, :]
        if ragged:
            within = addressing.inside(corner, place, geometry, within)
        x = ()
        for i in tl.static_range(len(inputs)):
            source = addressing.pointers(
                inputs[i], strides[i], corner, place, vector, across, aligned >> i & 1
            )
            x = x + (formulas.widen(tl.load(source, within, 0)),)
        counted = within
        if mask is not None:
            flags = addressing.pointers(
                mask, strides[last], corner, place, vector, across, aligned >> last & 1
            )
            counted = tl.load(flags, within, 0) != 0
        results, terms = formulas.apply(formula, x, coefficient, scalar, stored)
        for i in tl.static_range(first_output, last):
            if wanted >> (i - first_output) & 1:
                target = addressing.pointers(
                    outputs[i - first_output],
                    strides[i],
                    corner,
                    place,
                    vector,
                    across,
                    aligned >> i & 1,
                )
                result = results[i - first_output]
                if mask is not None:
                    result = tl.where(counted, result, 0.0)
                tl.store(target, result.to(stored), within)
        updated = ()
        for i in tl.static_range(len(sums)):
            updated = updated + (totals[i] + tl.where(counted, terms[i], 0.0),)
        totals = updated

    for i in tl.static_range(len(sums)):
        tl.store(sums[i] + segment * sums_stride + patch, tl.sum(totals[i], 1), present)


@kernel()
def pack(
    sources: tl.tuple,
    rows: tl.tuple,
    squares: tl.tuple,
    lifts: tl.tuple,
    strides: tl.tuple,
    geometries: tl.tuple,
    cuts: tl.tuple,
    layouts: tl.tuple,
    vectors: tl.int32,
    width_16: tl.int32,
    steps: tl.int32,
    gain: tl.float64,
    offset: tl.float64,
    centre: tl.float64,
    activate: tl.constexpr,
    adjusted: tl.constexpr,
    centred: tl.constexpr,
    measure: tl.constexpr,
    aligned: tl.constexpr,
    ragged: tl.constexpr,
    vector: tl.constexpr,
    across: tl.constexpr,
    group: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """The tuples run over the sides, each of which has its own run of blocks."""
    stored: tl.constexpr = sources[0].dtype.element_ty
    lanes: tl.constexpr = 128 // stored.primitive_bitwidth
    for side in tl.static_range(len(sources)):
        first, end, item_patches, item_stride, sums_stride = integers(layouts[side])
        if tl.program_id(0) >= first and tl.program_id(0) < end:
            cut = integers(cuts[side])
            patch, present, segment = _share(tl.program_id(0) - first, cut, group, across)
            corner = addressing.corners(patch, geometries[side], across)
            start = (patch // item_patches).to(tl.int64) * item_stride * lanes
            start += (patch % item_patches).to(tl.int64) * width_16 * 16
            square_sums = formulas.widen(tl.zeros((group, span), stored))
            lift_sums = square_sums
            taken = formulas.constant(centre, square_sums)
            for step in range(steps):
                element = (segment * steps + step) * span + tl.arange(0, span)
                place = addressing.places(element, geometries[side], vector)
                counted = present[:, None] & (element // vector < vectors)[None, :]
                within = counted
                if ragged:
                    within = addressing.inside(corner, place, geometries[side], within)
                source = addressing.pointers(
                    sources[side], strides[side], corner, place, vector, across, aligned >> side & 1
                )
                row = formulas.encode(tl.load(source, within, 0), gain, offset, activate, adjusted)[
                    0
                ]
                if ragged:
                    row = tl.where(within, row, -taken)
                if ragged or adjusted:  # Otherwise what was not loaded is zero already.
                    row = tl.where(counted, row, 0.0)
                padded = present[:, None] & (element < width_16 * 16)[None, :]
                tl.store(rows[side] + start[:, None] + element[None, :], row.to(stored), padded)
                square_sums += row * row
                if centred:
                    lift_sums += tl.where(counted, taken * (row + 0.5 * taken), 0.0)
            if measure:
                index = segment.to(tl.int64) * sums_stride + patch
                tl.store(squares[side] + index, tl.sum(square_sums, 1), present)
                tl.store(lifts[side] + index, tl.sum(lift_sums, 1), present)
