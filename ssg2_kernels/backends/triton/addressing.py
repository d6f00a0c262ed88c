"""Patch addressing: tiles of patches by elements.

The last axis is counted in vectors: of `vector` elements of a patch or, where patches are one
element wide, of `across` patches. An `aligned` tensor's strides are counted in vectors too, which
shows the compiler that it may use wide accesses, and its offsets within a patch fit 32 bits.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...patches import Axis, Grid
from ..program import ACCESS_BYTES
from .launch import integers


class Addressing:
    """The host's side: grids that share their vectors, and tensors, as kernel arguments."""

    def __init__(self, itemsize: int, *grids: Grid, whole: int = 0) -> None:
        """A vector of patches must divide `whole`."""
        last = [grid[-1] for grid in grids]
        widest = math.gcd(ACCESS_BYTES // itemsize, *[axis.size for axis in last])
        self.vector = math.gcd(widest, *[axis.length for axis in last])
        narrow = all(axis.length == 1 and not axis.ragged for axis in last)
        self.across = math.gcd(widest, whole) if narrow else 1
        self._grids, self._unit = grids, self.vector * self.across
        self.constants = {
            "vector": self.vector,
            "across": self.across,
            "ragged": any(grid.ragged for grid in grids),
        }

    def geometry(self, grid: Grid) -> tuple[tuple[int, ...], ...]:
        """Sizes, patch counts and patch lengths."""
        size, patches, length = grid[-1]
        last = Axis(size // self._unit, patches // self.across, length // self.vector)
        return tuple(zip(*grid[:-1], last, strict=True))

    def operands(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """Each tensor's `strides`, and its bit in `aligned`. Several grids have one tensor each."""
        strides, aligned = [], 0
        for bit, (x, grid) in enumerate(zip(tensors, itertools.cycle(self._grids))):
            *outer, step = x.stride()
            reach = sum((axis.length - 1) * n for axis, n in zip(grid, x.stride(), strict=True))
            if step == 1 and math.gcd(self._unit, *outer) == self._unit and reach < 1 << 31:
                strides.append((*[stride // self._unit for stride in outer], 1))
                aligned |= 1 << bit
            else:
                strides.append((*outer, step * self._unit))
        return {"strides": tuple(strides), "aligned": aligned}


@triton.jit
def _unravel(index: tl.tensor, extents: tl.tuple) -> tl.tuple:
    index = index.to(tl.uint32)
    digits = ()
    for axis in tl.static_range(len(extents) - 1, 0, -1):
        extent = extents[axis].to(tl.uint32)
        rest = index // extent
        digits = (index - rest * extent,) + digits
        index = rest
    return (index,) + digits


@triton.jit
def corners(patch: tl.tensor, geometry: tl.tuple, across: tl.constexpr) -> tl.tuple:
    """Where each patch's vector starts along each axis, and the patch's lane in it."""
    digits, lengths = _unravel(patch // across, integers(geometry[1])), integers(geometry[2])
    position = ()
    for axis in tl.static_range(len(digits)):
        position = position + (digits[axis].to(tl.int64) * lengths[axis],)
    return position, patch % across


@triton.jit
def places(element: tl.tensor, geometry: tl.tuple, vector: tl.constexpr) -> tl.tuple:
    """Where each element's vector lies in its patch along each axis, and its lane."""
    return _unravel(element // vector, integers(geometry[2])), element % vector


@triton.jit
def inside(corner: tl.tuple, place: tl.tuple, geometry: tl.tuple, within: tl.tensor) -> tl.tensor:
    """Narrows the mask `within` to the positions that do not overhang."""
    sizes, lengths = integers(geometry[0]), integers(geometry[2])
    for axis in tl.static_range(len(sizes)):
        extent = tl.maximum(tl.minimum(sizes[axis] - corner[0][axis], lengths[axis]), 0)
        within = within & (place[0][axis][None, :] < extent.to(tl.uint32)[:, None])
    return within


@triton.jit
def _offset(
    where: tl.tuple,
    strides: tl.tuple,
    lanes: tl.constexpr,
    unit: tl.constexpr,
    aligned: tl.constexpr,
    integer: tl.constexpr,
) -> tl.tensor:
    position, lane = where
    offset = position[0].to(integer) * strides[0].to(integer)
    for axis in tl.static_range(1, len(position)):
        offset += position[axis].to(integer) * strides[axis].to(integer)
    if aligned:
        offset *= unit
        if lanes > 1:
            offset = tl.max_contiguous(tl.multiple_of(offset + lane, lanes), lanes)
    elif lanes > 1:
        offset += lane.to(tl.int64) * (strides[len(strides) - 1] // lanes)
    return offset


@triton.jit
def pointers(
    base: tl.tensor,
    strides: tl.tuple,
    corner: tl.tuple,
    place: tl.tuple,
    vector: tl.constexpr,
    across: tl.constexpr,
    aligned: tl.constexpr,
) -> tl.tensor:
    """A tile of [patches, elements] pointers."""
    strides = integers(strides)
    start = _offset(corner, strides, across, vector * across, aligned, tl.int64)
    integer: tl.constexpr = tl.int32 if aligned else tl.int64
    along = _offset(place, strides, vector, vector * across, aligned, integer)
    return (base + start)[:, None] + along[None, :]
