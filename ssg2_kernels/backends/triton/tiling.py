"""What the kernels around a matrix product share.

Row widths are passed in units of 16 elements, and item strides of rows in units of 16 bytes. Those
units show the compiler their alignment.
"""

import triton
import triton.language as tl

from . import formulas


@triton.jit
def tile(
    rows: tl.tensor, columns: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> tl.tuple:
    """A block's tile row, its tile column, and what is left of its number."""
    block, across, down = tl.program_id(0), tl.cdiv(columns, width), tl.cdiv(rows, height)
    return block // across % down, block % across, (block // across // down).to(tl.int64)


@triton.jit
def item_rows(rows: tl.tensor, item: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return rows + item * stride * (128 // rows.dtype.element_ty.primitive_bitwidth)


@triton.jit
def accumulator(rows: tl.tensor, height: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    return formulas.widen(tl.zeros((height, width), rows.dtype.element_ty))


@triton.jit
def pieces(whole: tl.tensor, halvings: tl.constexpr) -> tl.tuple:
    """A tile's columns in 2^halvings pieces. An epilogue on one at a time needs fewer registers."""
    result = (whole,)
    for _ in tl.static_range(halvings):
        halves = ()
        for i in tl.static_range(len(result)):
            paired = result[i].reshape(result[i].shape[0], 2, result[i].shape[1] // 2)
            left, right = paired.permute(0, 2, 1).split()
            halves = halves + (left, right)
        result = halves
    return result


@triton.jit
def matrix_tile(
    base: tl.tensor,
    first_row: tl.tensor,
    row_length: tl.tensor,
    height: tl.constexpr,
    column: tl.tensor,
) -> tl.tensor:
    """Pointers to some columns of `height` rows of a contiguous matrix."""
    within = tl.arange(0, height)[:, None] * row_length + column[None, :]
    return base + first_row * row_length + within
