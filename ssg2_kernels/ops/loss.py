"""The Tanimoto loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends.program import Program
from ..backends.stages import MAX_COUNT, Backend, Formula, Walk
from ..patches import Grid, memory_order
from ..precision import compute_type, negligible
from .operator import Operator


class Loss(Operator):
    """Each slice is one patch. Saved: three slopes for each slice, then how many slices count.

    A walk numbers the slices in memory order. The saved ones are in index order, because autograd
    may hand the inputs back with other strides.
    """

    def reference(self, *arguments: Any) -> Tensor:
        pred, target, mask, axes, depth = arguments
        return reference.tanimoto_loss(pred, target, axes, depth=depth, mask=mask)

    def obstacle(self, *arguments: Any) -> str | None:
        pred, _, _, axes, _ = arguments
        if torch.compiler.is_exporting() or not pred.is_cuda or pred.numel() <= MAX_COUNT:
            return None
        elements = math.prod([pred.shape[axis] for axis in axes])
        if elements > MAX_COUNT or pred.numel() > elements * MAX_COUNT:
            return "it takes at most 2^30 slices, of at most 2^30 elements"
        return None

    def result_type(self, dtype: torch.dtype) -> torch.dtype:
        return compute_type(dtype)

    def allocate(self, *arguments: Any) -> list[Tensor]:
        pred, _, _, axes, _ = arguments
        slices = math.prod([size for axis, size in enumerate(pred.shape) if axis not in axes])
        wide = compute_type(pred.dtype)
        return [pred.new_empty((), dtype=wide), pred.new_empty(3 * slices + 1, dtype=wide)]

    def record(self, backend: Backend, program: Program, results: Any, *arguments: Any) -> None:
        *tensors, axes, depth = arguments
        loss, saved = results
        grid, slopes, (pred, target, mask) = _in_memory_order(tensors, axes, saved)
        sums, counted = program.empty((4, *slopes.shape[1:]), loss.dtype), saved[-1:]
        total, flat = program.empty((1,), loss.dtype), sums.view(4, -1).unbind()
        backend.walk(program, Walk(Formula.LOSS_SUMS, grid, (pred, target), mask=mask, sums=flat))
        terms = Walk(
            Formula.LOSS_TERMS,
            Grid.reducing(sums.shape[1:], range(pred.ndim)),
            sums.unbind(),
            slopes.unbind(),
            sums=(total, counted),
            scalars=(2.0**depth, negligible(loss.dtype)),
        )
        backend.walk(program, terms)
        backend.walk(program, Walk.elementwise(Formula.LOSS_MEAN, (total, counted), [loss[None]]))

    def record_backward(
        self, backend: Backend, program: Program, grad: Tensor, saved: Any, grads: Any, *rest: Any
    ) -> None:
        *tensors, axes, _ = rest
        tensors += grads[:2]
        grid, slopes, (pred, target, mask, *outputs) = _in_memory_order(tensors, axes, saved[0])
        if not slopes.is_contiguous():
            scattered, slopes = slopes, program.empty((slopes.numel(),), slopes.dtype)
            each_alone = Grid.reducing(scattered.shape, [])
            backend.walk(program, Walk(Formula.SUM, each_alone, [scattered], sums=[slopes]))
        coefficients = (*slopes.view(3, -1), saved[0][-1:], grad[None])
        backend.walk(
            program, Walk(Formula.LOSS_BACKWARD, grid, (pred, target), outputs, mask, coefficients)
        )


def _in_memory_order(
    tensors: Sequence[Any], reduced: Sequence[int], saved: Tensor
) -> tuple[Grid, Tensor, list[Any]]:
    """The slices, their saved slopes and the tensors, with the axes as the first tensor's lie."""
    shape, order = tensors[0].shape, memory_order(tensors[0].stride())
    grid = Grid.reducing(shape, reduced)
    slopes = saved[:-1].view(3, *[axis.patches for axis in grid])
    permuted = [None if x is None else x.expand(shape).permute(order) for x in tensors]
    return grid.permuted(order), slopes.permute(0, *[axis + 1 for axis in order]), permuted


LOSS = Loss(
    "tanimoto_loss", ["Tensor pred", "Tensor target", "Tensor? mask"], ["int[] dim", "float depth"]
)
