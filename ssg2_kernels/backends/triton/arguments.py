"""The arguments that several Triton kernels share."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import PADDING, Encoding, Panel, Strip
from ..program import ACCESS_BYTES, ceil_div
from ..tiles import ProductTile
from .addressing import Addressing


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def item_stride(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0) * rows.itemsize // ACCESS_BYTES


def of_panel(panel: Panel) -> dict[str, Any]:
    def sizes(strip: Strip) -> tuple[int, ...]:
        factors = 0 if strip.factors is None else strip.factors.stride(0)
        return strip.squares.shape[1], item_stride(strip.rows), strip.squares.stride(0), factors

    keys, queries = panel.keys, panel.queries
    return {
        "keys": keys.rows,
        "queries": queries.rows,
        "key_sizes": sizes(keys),
        "query_sizes": sizes(queries),
        "statistics": (keys.squares, queries.squares, keys.lifts, queries.lifts),
        "key_factors": keys.factors,
        "query_factors": queries.factors,
        "items": panel.shape[0],
        "width_16": ceil_div(keys.side.grid.elements, PADDING),
        "alpha": panel.alpha,
        "smooth": panel.smooth,
        "scale": panel.scale,
        "even": 1 if panel.shape[2] % 4 else 4,
        "stored": getattr(tl, str(panel.dtype).removeprefix("torch.")),
    }


def of_dots(dots: Tensor | None) -> dict[str, Any]:
    return {"dots": dots, "parts": 0 if dots is None else len(dots)}


def of_tile(tile: ProductTile, dtype: torch.dtype, result_columns: int = 0) -> dict[str, Any]:
    """`result_columns` is the width of what the epilogue works on, if not the tile's."""
    precision = "ieee"
    if dtype == torch.float32 and not triton.knobs.runtime.interpret:
        # Six bfloat16 products carry all of float32's digits, and run on the matrix units.
        precision = "tf32" if allows_tf32() and not torch.version.hip else "bf16x6"
    columns = result_columns or tile.columns
    pieces = ceil_div(tile.rows * columns, 32 * tile.warps * tile.piece)
    return {
        "height": tile.rows,
        "width": tile.columns,
        "depth": tile.depth,
        "warps": tile.warps,
        "stages": tile.stages,
        "halvings": min(pieces, columns // PADDING).bit_length() - 1,
        "precision": precision,
    }


def of_encoding(encoding: Encoding) -> dict[str, Any]:
    adjusted = encoding.gain != 1 or encoding.offset != 0
    return {**encoding._asdict(), "adjusted": adjusted, "centred": bool(encoding.centre)}


def of_gradient(own: Strip, grad: Tensor | None) -> dict[str, Any]:
    """What `gradient.unpack` needs to address a merged strip."""
    source, grid = own.side.tensor, own.side.grid
    addressing = Addressing(source.itemsize, grid, whole=math.gcd(own.squares.shape[1], own.first))
    tensors = source, source if grad is None else grad
    return {
        "source": source,
        "grad": grad,
        "geometry": addressing.geometry(grid),
        "vectors": grid.elements // addressing.vector,
        **addressing.operands(tensors),
        **addressing.constants,
    }
