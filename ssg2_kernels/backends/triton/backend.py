"""Launch geometry and arguments of the Triton kernels."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from ...patches import Grid
from ...precision import compute_type
from ..cuts import blocks
from ..gpu import MAX_PARTS, PADDING, Encoding, GpuFrame, Packing, Panel, Projection, Slopes
from ..panels import GpuBackend
from ..program import ACCESS_BYTES, Program, ceil_div, next_power_of_two, round_up
from ..stages import Side, Walk
from ..tiles import ProductTile
from . import arguments, gradient, narrow, passes, scores
from .addressing import Addressing
from .boost import boost as boost_kernel
from .launch import Launch

# The tiles of an epilogue that reads its dot products from memory.
_COMPARE_STORED = ProductTile(1, 256, 0, 2, 1)
_SLOPES_STORED = ProductTile(32, 32, 0, 4, 1)
# A product is bound by memory if it sums over fewer terms than this.
_SHALLOW_TERMS = 512


class TritonBackend(GpuBackend):
    frame = GpuFrame

    def settings(self) -> Hashable:
        return super().settings(), arguments.allows_tf32()

    def launch_walk(self, program: Program, walk: Walk, together: int, segments: int) -> None:
        grid, first = walk.grid, walk.inputs[0]
        # Triton takes no None in a tuple, so an input stands in for an output that is not wanted.
        outputs = tuple(first if x is None else x for x in walk.outputs)
        operands = [*walk.inputs, *outputs] + ([] if walk.mask is None else [walk.mask])
        addressing = Addressing(first.itemsize, grid)
        tile = self._pass_tile(program, first, addressing, grid.elements, together, segments)
        count, cut = _cut(grid, tile["group"], segments)
        scalar_0, scalar_1, *_ = (*map(float, walk.scalars), 0.0, 0.0)
        Launch(
            program,
            passes.walk,
            count,
            inputs=tuple(walk.inputs),
            outputs=outputs,
            mask=walk.mask,
            coefficients=tuple(walk.coefficients),
            sums=tuple(walk.sums),
            coefficient_steps=tuple(int(x.numel() > 1) for x in walk.coefficients),
            geometry=addressing.geometry(grid),
            cut=cut,
            sums_stride=walk.sums[0].stride(0) if walk.sums else 0,
            vectors=grid.elements // addressing.vector,
            scalar_0=scalar_0,
            scalar_1=scalar_1,
            formula=walk.formula.name,
            wanted=sum((x is not None) << bit for bit, x in enumerate(walk.outputs)),
            **addressing.operands(operands),
            **tile,
        )

    def launch_pack(
        self,
        program: Program,
        packings: Sequence[Packing],
        encoding: Encoding,
        together: int,
        segments: int,
    ) -> None:
        sides, rows = [packing.side for packing in packings], packings[0].rows
        sources, grids = tuple(side.tensor for side in sides), [side.grid for side in sides]
        addressing = Addressing(rows.itemsize, *grids)
        tile = self._pass_tile(program, rows, addressing, rows.shape[2], together, segments)
        end, cuts, layouts = 0, [], []
        for side, target, _ in packings:
            count, cut = _cut(side.grid, tile["group"], segments)
            cuts.append(cut)
            counts = target.shape[1], arguments.item_stride(target), side.squares.stride(0)
            layouts.append((end, end + count, *counts))
            end += count
        Launch(
            program,
            passes.pack,
            end,
            sources=sources,
            rows=tuple(packing.rows for packing in packings),
            squares=tuple(side.squares for side in sides),
            lifts=tuple(side.lifts for side in sides),
            measure=packings[0].measure,
            geometries=tuple(map(addressing.geometry, grids)),
            cuts=tuple(cuts),
            layouts=tuple(layouts),
            vectors=grids[0].elements // addressing.vector,
            width_16=rows.shape[2] // PADDING,
            **addressing.operands(sources),
            **arguments.of_encoding(encoding),
            **tile,
        )

    def compare(
        self, program: Program, panel: Panel, gram: Tensor | None, bias: Tensor | None, out: Tensor
    ) -> None:
        if gram is None and out.ndim == 2 and self.is_narrow(program, panel.keys.side):
            self._launch_narrow(program, narrow.narrow_gates, panel, bias=bias, gates=out)
            return
        batch, keys, queries = panel.shape
        tiles = self.tiles(program, panel.dtype)
        # Each column of tiles has its part of the gates.
        row_bytes = 0 if gram is not None else out.itemsize * queries / tiles.small.columns
        budget = tiles.product_budget(panel.keys.side.tensor)
        for items, some in blocks(batch, keys, row_bytes, budget):
            with program.scope():
                self._compare(program, panel.part(items, some), gram, bias, out[items, some])

    def _compare(
        self, program: Program, panel: Panel, gram: Tensor | None, bias: Tensor | None, out: Tensor
    ) -> None:
        dots = self._split_dots(program, panel)
        tile = self._gram_tile(program, panel, "gram") if dots is None else _COMPARE_STORED
        columns = ceil_div(panel.shape[2], tile.columns)
        gates, matrix = (out, None) if out.ndim == 2 else (None, out)
        if gates is not None and columns > 1:
            gates = program.empty((columns, out.numel()), out.dtype)
        Launch(
            program,
            scores.compare,
            _tile_count(panel, tile),
            gram=gram,
            bias=bias,
            gates=gates,
            matrix=matrix,
            **arguments.of_panel(panel),
            **arguments.of_dots(dots),
            **arguments.of_tile(tile, panel.dtype),
        )
        if gates is not None and columns > 1:
            self.walk(program, Walk.summing(gates, out.view(-1)))

    def _split_dots(self, program: Program, panel: Panel) -> Tensor | None:
        """Partial dot products, where a panel's own tiles are too few to fill the chip."""
        assert panel.keys.rows is not None
        length, tiles = panel.keys.rows.shape[2], self.tiles(program, panel.dtype)
        large = panel.shape[1] >= tiles.gram.rows and panel.shape[2] >= tiles.gram.columns
        tile = tiles.gram if large else tiles.small
        # A multiprocessor holds one large tile, or two small ones.
        room = self.chip(program.device).processors * (1 if large else 2)
        parts = min(room // _tile_count(panel, tile), length // _SHALLOW_TERMS)
        if parts < 2 or length < 4 * _SHALLOW_TERMS:
            return None
        part = round_up(ceil_div(length, parts), max(tile.depth, PADDING))
        dots = program.empty((ceil_div(length, part), *panel.shape), compute_type(panel.dtype))
        Launch(
            program,
            scores.split_gram,
            _tile_count(panel, tile) * len(dots),
            dots=dots,
            part_16=part // PADDING,
            **arguments.of_panel(panel),
            **arguments.of_tile(tile, panel.dtype),
        )
        return dots

    def slope_parts(self, program: Program, panel: Panel, kept: bool) -> tuple[int, int]:
        _, keys, queries = panel.shape
        tile = self._slopes_tile(program, panel, kept)
        return ceil_div(queries, tile.columns), ceil_div(keys, tile.rows)

    def launch_slopes(
        self,
        program: Program,
        panel: Panel,
        gram: Tensor | None,
        upstream: Tensor | None,
        slopes: Slopes,
    ) -> None:
        tile = self._slopes_tile(program, panel, gram is not None)
        dots = None if gram is None else gram[None]
        Launch(
            program,
            scores.slopes,
            _tile_count(panel, tile),
            upstream=upstream,
            upstream_strides=None if upstream is None else upstream.stride()[:2],
            **slopes._asdict(),
            **arguments.of_panel(panel),
            **arguments.of_dots(dots),
            **arguments.of_tile(tile, panel.dtype),
        )

    def project(self, program: Program, projection: Projection, encoding: Encoding) -> None:
        own, pulls, rows, sums, boost, grad = projection
        items, own_count, other_count = pulls.shape
        tiles = self.tiles(program, rows.dtype)
        deep = other_count >= _SHALLOW_TERMS and rows.shape[2] >= tiles.project.columns
        named = arguments.of_gradient(own, grad)
        # Masks and short accesses take registers, which only smaller tiles have to spare.
        simple = not named["ragged"] and named["vector"] * rows.itemsize == ACCESS_BYTES
        tile = tiles.project if deep and simple else tiles.project_shallow
        if not (deep or simple) or own_count < tile.rows or rows.shape[2] < tile.columns:
            tile = tiles.small
        if not simple:
            tile = tile._replace(piece=tile.piece // 2)
        Launch(
            program,
            gradient.project,
            items * ceil_div(own_count, tile.rows) * ceil_div(rows.shape[2], tile.columns),
            pulls=pulls,
            rows=rows,
            sums=sums,
            boost=boost,
            first=own.first,
            item_patches=own.side.patches,
            items=items,
            own_count=own_count,
            other_count=other_count,
            parts=len(sums),
            width_16=rows.shape[2] // PADDING,
            rows_item_stride=arguments.item_stride(rows),
            transposed=pulls.stride(2) != 1,
            most_parts=MAX_PARTS,
            **arguments.of_encoding(encoding),
            **named,
            **arguments.of_tile(tile, rows.dtype),
        )

    def fill_boost(
        self, program: Program, whole: Panel, grad_out: Tensor, factor: float, boost: Tensor
    ) -> None:
        if whole.keys.factors is None:
            super().fill_boost(program, whole, grad_out, factor, boost)
            return
        batch, keys, queries = whole.shape
        counts = {"keys": batch * keys, "queries": batch * queries, "weights": queries}
        named = arguments.of_panel(whole) | counts
        Launch(program, boost_kernel, 1, 16, 1, target=boost, factor=factor, span=2048, **named)

    def is_narrow(self, program: Program, side: Side) -> bool:
        row_bytes = round_up(side.grid.elements, PADDING) * side.tensor.itemsize
        return row_bytes <= self.tiles(program, side.tensor.dtype).narrow_bytes

    def project_narrow(
        self,
        program: Program,
        panel: Panel,
        encoding: Encoding,
        boost: Tensor | None,
        grad: Tensor | None,
        grad_factors: Tensor | None,
    ) -> None:
        self._launch_narrow(
            program,
            narrow.narrow_gradient,
            panel,
            weight_sums=grad_factors,
            boost=boost,
            **arguments.of_gradient(panel.keys, grad),
            **arguments.of_encoding(encoding),
        )

    def _launch_narrow(self, program: Program, kernel: Any, panel: Panel, **named: Any) -> None:
        depth = next_power_of_two(round_up(panel.keys.side.grid.elements, PADDING))
        tile = self.tiles(program, panel.dtype).narrow._replace(depth=depth)
        Launch(
            program,
            kernel,
            panel.shape[0] * ceil_div(panel.shape[1], tile.rows),
            **arguments.of_panel(panel),
            **arguments.of_tile(tile, panel.dtype, depth),
            **named,
        )

    def _pass_tile(
        self,
        program: Program,
        x: Tensor,
        addressing: Addressing,
        elements: int,
        together: int,
        segments: int,
    ) -> dict[str, Any]:
        tiles = self.tiles(program, x.dtype)
        # Short accesses each hold an address in registers, so their tiles are smaller.
        size = min(tiles.walk_bytes // x.itemsize, 512 * addressing.vector * addressing.across)
        group = max(together, addressing.across, size // max(next_power_of_two(elements), 32))
        span = max(size // group, PADDING)
        return {
            "group": group,
            "span": span,
            "steps": ceil_div(elements, segments * span),
            "warps": tiles.walk_warps,
            "stages": 1,
            **addressing.constants,
        }

    def _gram_tile(self, program: Program, panel: Panel, name: str) -> ProductTile:
        assert panel.keys.rows is not None
        tiles = self.tiles(program, panel.dtype)
        tile = getattr(tiles, name)
        fills_chip = 4 * _tile_count(panel, tile) >= 3 * self.chip(program.device).processors
        sizes = *panel.shape[1:], panel.keys.rows.shape[2]
        large = all(map(operator.ge, sizes, (tile.rows, tile.columns, _SHALLOW_TERMS)))
        return tile if fills_chip and large else tiles.small

    def _slopes_tile(self, program: Program, panel: Panel, kept: bool) -> ProductTile:
        return _SLOPES_STORED if kept else self._gram_tile(program, panel, "gram_backward")


def _cut(grid: Grid, group: int, segments: int) -> tuple[int, tuple[int, int, int]]:
    """A pass's blocks, and the numbers that share the patches out among them."""
    groups = ceil_div(grid.patches, group)
    neighbours = min(groups, ceil_div(grid[-1].patches, group))
    return round_up(groups, neighbours) * segments, (grid.patches, neighbours, segments)


def _tile_count(panel: Panel, tile: ProductTile) -> int:
    items, keys, queries = panel.shape
    return items * ceil_div(keys, tile.rows) * ceil_div(queries, tile.columns)
