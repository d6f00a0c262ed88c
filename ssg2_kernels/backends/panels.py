"""The order of the GPU kernels and the memory between them, for Triton and CUDA alike."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..patches import Grid
from .cuts import blocks, cut_pass, without_odd_end
from .gpu import (
    ALL,
    MAX_PARTS,
    PADDING,
    Encoding,
    GpuKernels,
    Packing,
    Panel,
    Projection,
    Slopes,
    Strip,
)
from .program import ACCESS_BYTES, Program, round_up
from .stages import Pair, Reduction, Side, Walk, merge_axes

# Lifts float16 rows of faint inputs clear of the subnormal range.
_FLOAT16_GAIN = 256.0


class GpuBackend(GpuKernels):
    def walk(self, program: Program, walk: Walk) -> None:
        for piece in without_odd_end(walk.merged()):
            together, segments = self.cut(program, piece.grid, piece.inputs[0], bool(piece.sums))
            with program.scope():
                parts = _parts_for(program, piece.sums, segments)
                self.launch_walk(program, replace(piece, sums=parts), together, segments)
                self._add_up(program, parts, piece.sums)

    def scores(
        self,
        program: Program,
        pair: Pair,
        reduction: Reduction | None,
        out: Tensor,
        spare: Tensor | None,
    ) -> None:
        k_rows, q_rows = _rows_for(program, pair.k, spare), _rows_for(program, pair.q, None)
        self._pack(program, pair, [Packing(pair.q, q_rows, True), Packing(pair.k, k_rows, True)])
        whole = _whole_panel(pair, reduction, k_rows, q_rows, None)
        with program.scope():
            self.compare(program, whole, pair.gram, reduction.bias if reduction else None, out)

    def scores_backward(
        self,
        program: Program,
        pair: Pair,
        reduction: Reduction | None,
        grad_out: Tensor,
        grad_q: Tensor | None,
        grad_k: Tensor | None,
        grad_weight: Tensor | None,
    ) -> None:
        dtype, batch = pair.k.tensor.dtype, len(grad_out)
        keys, queries = pair.k.patches, pair.q.patches
        recompute = pair.gram is None
        budget = self.tiles(program, dtype).pulls_budget(pair.k.tensor)
        narrow = recompute and reduction is not None and self.is_narrow(program, pair.k)
        one_sweep = not recompute or (keys * queries * dtype.itemsize <= budget and not narrow)

        # In one sweep an item's key rows are last read before its key gradient is written.
        k_rows = q_rows = None
        if recompute or grad_q is not None:
            k_rows = _rows_for(program, pair.k, grad_k if one_sweep else None)
        if recompute or grad_k is not None:
            q_rows = _rows_for(program, pair.q, None)
        sides = (pair.q, q_rows), (pair.k, k_rows)
        self._pack(
            program, pair, [Packing(s, rows, False) for s, rows in sides if rows is not None]
        )

        whole = _whole_panel(pair, reduction, k_rows, q_rows, grad_out)
        boost = None
        if dtype == torch.float16 and (grad_q is not None or grad_k is not None):
            boost = program.empty((1,), torch.float32)
            self.fill_boost(program, whole, grad_out, 2 * whole.alpha * abs(whole.scale), boost)
        if narrow:
            self._narrow_sweeps(program, whole, _encoding(pair), boost, grad_q, grad_k, grad_weight)
            return
        sweep = _Sweep(self, program, pair, whole, None if reduction else grad_out, boost)

        # A side's gradient needs all patches of the other side. Where an item's pulls are too
        # large to hold at once, each side gets a sweep of its own, and nothing is accumulated.
        if not one_sweep and grad_k is not None:
            for items, some in blocks(batch, keys, queries * dtype.itemsize, budget):
                sweep.run(items, some, ALL, None, grad_k, None)
            grad_k = None
        if grad_q is None and grad_k is None and grad_weight is None:
            return
        cuts = list(blocks(batch, queries, keys * dtype.itemsize if recompute else 0, budget))
        groups = {start: row for row, start in enumerate(sorted({cut[0].start for cut in cuts}))}
        weights = [] if grad_weight is None else [grad_weight]
        parts = _parts_for(program, weights, len(groups))
        for items, some in cuts:
            weight_part = parts[0][groups[items.start], some] if parts else None
            sweep.run(items, ALL, some, grad_q, grad_k, weight_part)
        self._add_up(program, parts, weights)

    def fill_boost(
        self, program: Program, whole: Panel, grad_out: Tensor, factor: float, boost: Tensor
    ) -> None:
        """A factor that puts the pulls high in float16's range, whatever the gradient's size."""
        keys, queries = whole.keys, whole.queries
        weights = [] if queries.factors is None else [queries.factors]
        statistics = keys.squares, keys.lifts, queries.squares, queries.lifts
        fill = functools.partial(_fill_boost, factor, whole.smooth)
        program.call(fill, boost, grad_out, *statistics, *weights)

    def _narrow_sweeps(
        self,
        program: Program,
        whole: Panel,
        encoding: Encoding,
        boost: Tensor | None,
        grad_q: Tensor | None,
        grad_k: Tensor | None,
        grad_weight: Tensor | None,
    ) -> None:
        weights = [] if grad_weight is None else [grad_weight]
        parts = _parts_for(program, weights, whole.shape[0])
        for own, other, grad, grad_factors in (
            (whole.keys, whole.queries, grad_k, None),
            (whole.queries, whole.keys, grad_q, parts[0] if parts else None),
        ):
            if grad is not None or grad_factors is not None:
                own, grad = _merged(own, grad)
                panel = whole._replace(keys=own, queries=other)
                self.project_narrow(program, panel, encoding, boost, grad, grad_factors)
        self._add_up(program, parts, weights)

    def _pack(self, program: Program, pair: Pair, packings: Sequence[Packing]) -> None:
        if not packings:
            return
        merged = []
        for side, rows, measure in packings:
            grid, (tensor,) = merge_axes(side.grid, [side.tensor])
            merged.append(Packing(side._replace(tensor=tensor, grid=grid), rows, measure))
        last = merged[-1]
        together, segments = self.cut(program, last.side.grid, last.side.tensor, last.measure)
        with program.scope():
            pending = []
            for index, (side, rows, measure) in enumerate(merged):
                if measure:
                    totals = [side.squares.view(-1), side.lifts.view(-1)]
                    squares, lifts = parts = _parts_for(program, totals, segments)
                    merged[index] = Packing(side._replace(squares=squares, lifts=lifts), rows, True)
                    pending.append((parts, totals))
            self.launch_pack(program, merged, _encoding(pair), together, segments)
            for parts, totals in pending:
                self._add_up(program, parts, totals)

    def cut(self, program: Program, grid: Grid, x: Tensor, summed: bool) -> tuple[int, int]:
        processors = self.chip(program.device).processors
        return cut_pass(grid, x, summed, self.tiles(program, x.dtype), processors)

    def _add_up(self, program: Program, parts: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
        """Completes the sums that `_parts_for` made room for."""
        if not parts or len(parts[0]) == 1:
            return
        (segments, patches), first = parts[0].shape, totals[0]
        joined = first.as_strided((len(totals), patches), (patches, 1))
        if list(map(program.locate, joined)) == list(map(program.locate, totals)):
            parts = [parts[0].as_strided((segments, joined.numel()), parts[0].stride())]
            totals = [joined.view(-1)]
        for part, total in zip(parts, totals, strict=True):
            self.walk(program, Walk.summing(part, total))


class _Sweep:
    """Turns panels into gradients."""

    def __init__(
        self,
        backend: GpuBackend,
        program: Program,
        pair: Pair,
        whole: Panel,
        upstream: Tensor | None,
        boost: Tensor | None,
    ) -> None:
        self.backend, self.program, self.whole = backend, program, whole
        self.gram, self.encoding, self.upstream, self.boost = (
            pair.gram,
            _encoding(pair),
            upstream,
            boost,
        )

    def run(
        self,
        items: slice,
        some_keys: slice,
        some_queries: slice,
        grad_q: Tensor | None,
        grad_k: Tensor | None,
        grad_weight: Tensor | None,
    ) -> None:
        backend, program = self.backend, self.program
        panel = self.whole.part(items, some_keys, some_queries)
        count, keys, queries = panel.shape
        wide, kinds = panel.keys.squares.dtype, 2 if self.encoding.centre else 1

        def empty(wanted: Tensor | None, *shape: int, dtype: torch.dtype = wide) -> Tensor | None:
            return None if wanted is None else program.empty(shape, dtype)

        with program.scope():
            either = grad_k if grad_q is None else grad_q
            pulls = empty(either, count, keys, round_up(queries, PADDING), dtype=panel.dtype)
            key_parts, query_parts = backend.slope_parts(program, panel, self.gram is not None)
            slopes = Slopes(
                pulls,
                empty(grad_k, key_parts, kinds, count, keys),
                empty(grad_q, query_parts, kinds, count, queries),
                empty(grad_weight, query_parts, count, queries),
                self.boost,
                centred=kinds == 2,
            )
            upstream = self.upstream
            if upstream is not None:
                upstream = upstream[items, some_keys, some_queries]
            with program.scope():
                backend.launch_slopes(program, panel, self.gram, upstream, slopes)
            if slopes.weight_sums is not None and grad_weight is not None:
                backend.walk(program, Walk.summing(slopes.weight_sums.flatten(0, 1), grad_weight))
            if pulls is not None:
                pulls = pulls[..., :queries]
                self._project(panel.queries, pulls.mT, panel.keys, slopes.query_sums, grad_q)
                self._project(panel.keys, pulls, panel.queries, slopes.key_sums, grad_k)

    def _project(
        self, own: Strip, pulls: Tensor, other: Strip, sums: Tensor | None, grad: Tensor | None
    ) -> None:
        if grad is None or sums is None or other.rows is None:
            return
        with self.program.scope():
            if len(sums) > MAX_PARTS:
                parts, sums = sums, self.program.empty((1, *sums.shape[1:]), sums.dtype)
                self.backend.walk(self.program, Walk.summing(parts.flatten(1), sums.view(-1)))
            own, grad = _merged(own, grad)
            projection = Projection(own, pulls, other.rows, sums, self.boost, grad)
            self.backend.project(self.program, projection, self.encoding)


def _merged(strip: Strip, grad: Tensor | None) -> tuple[Strip, Any]:
    grid, (tensor, grad) = merge_axes(strip.side.grid, [strip.side.tensor, grad])
    return strip._replace(side=strip.side._replace(tensor=tensor, grid=grid)), grad


def _encoding(pair: Pair) -> Encoding:
    small = pair.activate and abs(pair.shift) <= 1
    gain = _FLOAT16_GAIN if small and pair.q.tensor.dtype == torch.float16 else 1.0
    return Encoding(pair.activate, gain, pair.shift - pair.centre, gain * pair.centre)


def _whole_panel(
    pair: Pair,
    reduction: Reduction | None,
    k_rows: Tensor | None,
    q_rows: Tensor | None,
    grad_out: Tensor | None,
) -> Panel:
    weight = reduction.weight if reduction else None
    q_factors = None if weight is None else weight.expand(pair.q.squares.shape)
    return Panel(
        Strip(pair.k, 0, k_rows, pair.k.squares, pair.k.lifts, grad_out if reduction else None),
        Strip(pair.q, 0, q_rows, pair.q.squares, pair.q.lifts, q_factors),
        pair.alpha,
        pair.smooth * _encoding(pair).gain ** 2,
        reduction.scale if reduction else 1.0,
    )


def _rows_for(program: Program, side: Side, spare: Tensor | None) -> Tensor:
    """Room for a side's rows: in `spare`, if each item's rows fit in that item's memory."""
    batch, width = len(side.tensor), round_up(side.grid.elements, PADDING)
    if spare is not None:
        item = spare[0].numel()
        apart = batch == 1 or (
            spare.stride(0) == item and item * spare.itemsize % ACCESS_BYTES == 0
        )
        if apart and side.patches * width <= item:
            return spare.as_strided((batch, side.patches, width), (item, width, 1))
    return program.empty((batch, side.patches, width), side.tensor.dtype)


def _parts_for(program: Program, totals: Sequence[Tensor], segments: int) -> list[Tensor]:
    """For each total, its partial sums as [segments, patches]. All share their strides."""
    if segments == 1 or not totals:
        return [total[None] for total in totals]
    shape = (segments, len(totals), len(totals[0]))
    return list(program.empty(shape, totals[0].dtype).unbind(1))


def _fill_boost(
    factor: float, smooth: float, boost: Tensor, grad_out: Tensor, *operands: Tensor
) -> None:
    # |pull| ≤ 2α·|upstream| / (|key|²/2 + smooth). Two zero patches can pull far harder than any
    # others, but on nothing, so they are left to saturate.
    k_squares, k_lifts, q_squares, q_lifts, *weights = operands
    k_halves, q_halves = k_lifts.add(k_squares, alpha=0.5), q_lifts.add(q_squares, alpha=0.5)
    least_query = torch.where(q_halves > 0, q_halves, torch.inf).amin()
    floors = torch.where(k_halves > 0, k_halves, least_query) + smooth
    upstream = grad_out.abs() if grad_out.ndim == 2 else grad_out.abs().amax(2)
    bound = (upstream / floors).amax() * factor
    for weight in weights:
        bound = bound * weight.abs().amax()
    torch.clamp(2.0**15 / bound, 2.0**-60, 2.0**60, out=boost.view(()))
