"""Patch similarity, and the attention built on it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends.program import Program
from ..backends.stages import Backend, Formula, Pair, Reduction, Side, Walk
from ..patches import MAX_AXES, Grid, Patches, patch_counts
from ..precision import compute_type
from .operator import Operator

# A schema's integer list cannot hold None, so this stands for it.
EACH_INDEX = -1

_COMPARISON = ["int[] patches", "bool channels_last", "float smooth", "float depth"]


def _decode(patches: Sequence[int]) -> Patches:
    return [None if count == EACH_INDEX else count for count in patches]


def _count(x: Tensor, patches: Sequence[int]) -> int:
    return math.prod(patch_counts(x.shape, _decode(patches)))


def _allocate_saved(q: Tensor, k: Tensor, patches: Sequence[int], gated: bool) -> Tensor:
    """Room for the Gram matrix if it is small, two statistics for each patch, and the gates."""
    wide = compute_type(q.dtype)
    queries, keys = _count(q, patches), _count(k, patches)
    always = 2 * (queries + keys) + (keys if gated else 0)
    # The similarity's result is itself of the Gram matrix's size, so it can afford more.
    halves_of_an_input = 1 if gated else 8
    room = halves_of_an_input * math.prod(k.shape[1:]) * k.dtype.itemsize // (2 * wide.itemsize)
    # Arithmetic in place of a branch, so that symbolic shapes need no guard.
    keep = torch.sym_min(1, room // (queries * keys + always))
    return q.new_empty(q.shape[0] * (keep * queries * keys + always), dtype=wide)


class _Walked:
    """A call's tensors as the stages see them: with their axes in the order of the walk.

    The order is an argument of the operators, and not read from strides, because it numbers the
    saved patches, and a saved tensor may come back with other strides.
    """

    def __init__(self, program: Program, patches: Sequence[int], channels_last: bool) -> None:
        self.program, self.patches = program, _decode(patches)
        axes = list(range(1, len(patches) + 1))
        self.order = [0, *axes[1:], 1] if channels_last else [0, *axes]

    def tensor(self, x: Tensor | None) -> Any:
        return None if x is None else x.permute(self.order)

    def pair(
        self, q: Tensor, k: Tensor, saved: Tensor, gated: bool, *options: float
    ) -> tuple[Pair, Tensor]:
        """The pair to compare, and the gates that are saved behind its statistics."""
        batch = q.shape[0]
        grids = [Grid.of(x.shape, self.patches).permuted(self.order) for x in (q, k)]
        queries, keys = (grid.patches for grid in grids)
        sizes = [2 * queries, 2 * keys, keys if gated else 0]
        gram, q_stats, k_stats, gates = saved.split([len(saved) - sum(sizes), *sizes])
        smooth, depth, shift = options
        pair = Pair(
            Side(self.tensor(q), grids[0], *q_stats.view(2, batch, -1)),
            Side(self.tensor(k), grids[1], *k_stats.view(2, batch, -1)),
            gram.view(batch, keys // batch, -1) if len(gram) else None,
            activate=gated,
            shift=shift,
            smooth=smooth,
            alpha=2.0**depth,
        )
        return pair, gates

    def reading(self, x: Tensor, *owners: Tensor) -> Tensor:
        """`x`, whose last axes run over the owners' patches, dense and in the walk's numbering."""
        source = self._renumbered(x, owners)
        if source.is_contiguous():
            return source.view(x.shape)
        dense = self.program.empty(source.shape, x.dtype)
        self.program.call(Tensor.copy_, dense, source)
        return dense.view(x.shape)

    def writing(self, x: Tensor, *owners: Tensor) -> Tensor:
        """Where to write `x` in the walk's numbering; `written` then completes it."""
        target = self._renumbered(x, owners)
        return x if target.is_contiguous() else self.program.empty(x.shape, x.dtype)

    def written(self, dense: Tensor, x: Tensor, *owners: Tensor) -> None:
        if dense is not x:
            target = self._renumbered(x, owners)
            self.program.call(Tensor.copy_, target, dense.view(target.shape))

    def _renumbered(self, x: Tensor, owners: Sequence[Tensor]) -> Tensor:
        shape = list(x.shape[: -len(owners)])
        order = list(range(len(shape)))
        for owner in owners:
            order += [len(shape) + axis - 1 for axis in self.order[1:]]
            shape += patch_counts(owner.shape, self.patches)
        return x.view(shape).permute(order)


class _Comparing(Operator):
    multiplies = True

    def obstacle(self, *arguments: Any) -> str | None:
        if arguments[0].ndim > MAX_AXES:
            return f"it takes tensors of at most {MAX_AXES} axes"
        return None


class Similarity(_Comparing):
    """The stages make a matrix of keys by queries. T is symmetric, so q and k trade places."""

    def reference(self, *arguments: Any) -> Tensor:
        q, k, patches, _, smooth, depth = arguments
        return reference.patch_tanimoto_similarity(
            q, k, _decode(patches), smooth=smooth, depth=depth
        )

    def allocate(self, *arguments: Any) -> list[Tensor]:
        q, k, patches, *_ = arguments
        matrix = q.new_empty(q.shape[0], _count(q, patches), _count(k, patches))
        return [matrix, _allocate_saved(k, q, patches, gated=False)]

    def record(self, backend: Backend, program: Program, results: Any, *arguments: Any) -> None:
        q, k, patches, channels_last, smooth, depth = arguments
        matrix, saved = results
        walked = _Walked(program, patches, channels_last)
        pair, _ = walked.pair(k, q, saved, False, smooth, depth, 0.0)
        dense = walked.writing(matrix, q, k)
        backend.scores(program, pair, None, dense, spare=None)
        walked.written(dense, matrix, q, k)

    def record_backward(
        self, backend: Backend, program: Program, grad: Tensor, saved: Any, grads: Any, *rest: Any
    ) -> None:
        q, k, patches, channels_last, smooth, depth = rest
        walked = _Walked(program, patches, channels_last)
        pair, _ = walked.pair(k, q, saved[0], False, smooth, depth, 0.0)
        grad_q, grad_k = map(walked.tensor, grads)
        upstream = walked.reading(grad, q, k)
        backend.scores_backward(program, pair, None, upstream, grad_k, grad_q, None)


class Attention(_Comparing):
    """Scores, then the gate; backward, their adjoints in reverse."""

    def reference(self, *arguments: Any) -> Tensor:
        q, k, v, weight, bias, patches, _, smooth, depth, shift, scale = arguments
        weight = scale if weight is None else weight
        return reference.patch_tanimoto_attention(
            q, k, v, _decode(patches), weight, bias, smooth=smooth, depth=depth, shift=shift
        )

    def allocate(self, *arguments: Any) -> list[Tensor]:
        q, k, v, _, _, patches, *_ = arguments
        return [torch.empty_like(v), _allocate_saved(q, k, patches, gated=True)]

    def record(self, backend: Backend, program: Program, results: Any, *arguments: Any) -> None:
        walked, pair, reduction, gates = self._prepare(program, results[1], *arguments)
        v, out = walked.tensor(arguments[2]), walked.tensor(results[0])
        backend.scores(program, pair, reduction, gates.view(pair.k.squares.shape), spare=out)
        backend.walk(program, Walk(Formula.GATE, pair.k.grid, [v], [out], coefficients=[gates]))

    def record_backward(
        self, backend: Backend, program: Program, grad: Tensor, saved: Any, grads: Any, *rest: Any
    ) -> None:
        walked, pair, reduction, gates = self._prepare(program, saved[0], *rest)
        q, _, v = rest[:3]
        grad_q, grad_k, grad_v = map(walked.tensor, grads[:3])
        grad_weight, grad_bias = grads[3:]
        grad_gates = program.empty(gates.shape, gates.dtype)
        gate_backward = Walk(
            Formula.GATE_BACKWARD,
            pair.k.grid,
            [walked.tensor(v), walked.tensor(grad)],
            [grad_v],
            coefficients=[gates],
            sums=[grad_gates],
        )
        backend.walk(program, gate_backward)
        if grad_q is not None or grad_k is not None or grad_weight is not None:
            dense = None if grad_weight is None else walked.writing(grad_weight, q)
            upstream = grad_gates.view(pair.k.squares.shape)
            backend.scores_backward(program, pair, reduction, upstream, grad_q, grad_k, dense)
            if dense is not None:
                walked.written(dense, grad_weight, q)
        if grad_bias is not None:
            backend.walk(program, Walk.summing(grad_gates[:, None], grad_bias.view(1)))

    def _prepare(
        self, program: Program, saved: Tensor, *arguments: Any
    ) -> tuple[_Walked, Pair, Reduction, Tensor]:
        q, k, _, weight, bias, patches, channels_last, smooth, depth, shift, scale = arguments
        walked = _Walked(program, patches, channels_last)
        pair, gates = walked.pair(q, k, saved, True, smooth, depth, shift)
        if weight is not None:
            weight, scale = walked.reading(weight, q), 1.0
        elif scale is None:
            scale = 1 / pair.q.patches
        return walked, pair, Reduction(weight, scale, bias), gates


SIMILARITY = Similarity("patch_tanimoto_similarity", ["Tensor q", "Tensor k"], _COMPARISON)
ATTENTION = Attention(
    "patch_tanimoto_attention",
    ["Tensor q", "Tensor k", "Tensor v", "Tensor? weight", "Tensor? bias"],
    [*_COMPARISON, "float shift", "float? scale"],
)
