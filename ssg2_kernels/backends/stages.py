"""What a back end supplies: one pass over patches, and the scores with their adjoint.

Every tensor here is a `Program`'s meta tensor. "Wide" means in `compute_type`.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..patches import Axis, Grid, memory_order
from .program import Frame, Program, ceil_div

# The GPU kernels count patches, and the elements of one, in 32 bits; offsets have 64.
MAX_COUNT = 1 << 30
_SHORT_PATCH = 16


class Formula(enum.IntEnum):
    """What a walk computes. `csrc/formulas.h` lists the same, in this order, with operands."""

    D2S = 0
    D2S_BACKWARD = enum.auto()
    TNORM = enum.auto()
    TNORM_BACKWARD = enum.auto()
    TCONORM = enum.auto()
    TCONORM_BACKWARD = enum.auto()
    GATE = enum.auto()
    GATE_BACKWARD = enum.auto()
    LOSS_SUMS = enum.auto()
    LOSS_TERMS = enum.auto()
    LOSS_MEAN = enum.auto()
    LOSS_BACKWARD = enum.auto()
    SUM = enum.auto()
    GELU = enum.auto()
    GELU_BACKWARD = enum.auto()
    MEAN = enum.auto()
    VARIANCE = enum.auto()
    NORM_MAP = enum.auto()
    NORM = enum.auto()
    NORM_GELU = enum.auto()
    NORM_SUMS = enum.auto()
    NORM_GELU_SUMS = enum.auto()
    NORM_PULLS = enum.auto()
    NORM_BACKWARD = enum.auto()
    NORM_GELU_BACKWARD = enum.auto()


@dataclass(frozen=True)
class Walk:
    """One pass over tensors of one shape and type, which `grid` cuts into patches.

    At each position the formula turns `inputs`, the patch's `coefficients` and the `scalars` into
    `outputs` and terms of the patch's `sums`. Where `mask` is False the outputs are zero and the
    terms are left out. An output that is None is not wanted. Coefficients and sums are wide and
    contiguous, with one value for each patch; a coefficient may instead be one value for all.
    """

    formula: Formula
    grid: Grid
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor | None] = ()
    mask: Tensor | None = None
    coefficients: Sequence[Tensor] = ()
    sums: Sequence[Tensor] = ()
    scalars: Sequence[float] = ()

    @classmethod
    def elementwise(
        cls,
        formula: Formula,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor | None],
        scalars: Sequence[float] = (),
    ) -> Walk:
        """A walk in the outputs' memory order, with the inputs broadcast to them."""
        result = next(x for x in outputs if x is not None)
        order = memory_order(result.stride())
        axes, room = [], MAX_COUNT
        for size in reversed(result.permute(order).shape):
            length = min(size, room)
            axes.append(Axis(size, ceil_div(size, length), length))
            room //= length
        return cls(
            formula,
            Grid(reversed(axes)),
            [x.expand(result.shape).permute(order) for x in inputs],
            [None if x is None else x.permute(order) for x in outputs],
            scalars=scalars,
        )

    @classmethod
    def summing(cls, parts: Tensor, total: Tensor) -> Walk:
        """Sums `parts` over its first axis."""
        return cls(Formula.SUM, Grid.reducing(parts.shape, [0]), [parts], sums=[total])

    @property
    def tensors(self) -> list[Tensor]:
        """The operands that have the grid's shape."""
        return [x for x in (*self.inputs, *self.outputs, self.mask) if x is not None]

    def merged(self) -> Walk:
        """The same walk on the fewest axes."""
        grid, merged = merge_axes(self.grid, [*self.inputs, *self.outputs, self.mask])
        count = len(self.inputs)
        return replace(
            self, grid=grid, inputs=merged[:count], outputs=merged[count:-1], mask=merged[-1]
        )


def merge_axes(grid: Grid, tensors: Sequence[Tensor | None]) -> tuple[Grid, list]:
    """The grid and views of the tensors on the fewest axes that keep the numbering."""
    grid, strides = grid.merged([x.stride() for x in tensors if x is not None])
    shape, remaining = [axis.size for axis in grid], iter(strides)
    return grid, [None if x is None else x.as_strided(shape, next(remaining)) for x in tensors]


class Side(NamedTuple):
    """Queries or keys, and two wide [B, P] statistics that `scores` fills for the backward pass.

    A patch's row is its activated, shifted and zero-padded values less `Pair.centre`. `squares`
    is Σ row², and `lifts` is Σ (centre·row + centre²/2).
    """

    tensor: Tensor
    grid: Grid
    squares: Tensor
    lifts: Tensor

    @property
    def patches(self) -> int:
        """The number of patches in one item of the batch."""
        return self.squares.shape[1]


@dataclass(frozen=True)
class Pair:
    """The patches to compare. `gram`, wide and [B, Pk, Pq], is there if it is small enough to keep.

    `activate` applies d2s and then adds `shift`.
    """

    q: Side
    k: Side
    gram: Tensor | None
    activate: bool
    shift: float
    smooth: float
    alpha: float

    @property
    def centre(self) -> float:
        """What is taken off the rows before they are rounded and multiplied.

        The shift would use up the rows' precision and cancel in the gradient, so it is put back
        afterwards. That cancels in turn for patches that are short or mostly padding, which
        costs full precision more than it gains.
        """
        dtype = self.q.tensor.dtype
        if dtype.itemsize > 2 and (self.q.grid.ragged or self.q.grid.elements < _SHORT_PATCH):
            return 0.0
        return torch.tensor(self.shift, dtype=dtype, device="cpu").item()


class Reduction(NamedTuple):
    """gate_j = bias + scale · Σ_i weight_i · T_ij. Tensors are wide; no weight means ones."""

    weight: Tensor | None
    scale: float
    bias: Tensor | None


class Backend(ABC):
    """A set of kernels. Its stages add steps to a program and run nothing themselves."""

    device_type: str
    frame: Callable[..., Frame] = Frame

    def settings(self) -> Hashable:
        """The outside state that plans depend on, so that a change makes new ones."""
        return None

    @abstractmethod
    def walk(self, program: Program, walk: Walk) -> None: ...

    @abstractmethod
    def scores(
        self,
        program: Program,
        pair: Pair,
        reduction: Reduction | None,
        out: Tensor,
        spare: Tensor | None,
    ) -> None:
        """Fills the pair's statistics, its Gram matrix if that is kept, and contiguous `out`.

        `out` is the wide gates [B, Pk], or without a reduction the similarities [B, Pk, Pq] in the
        inputs' type. `spare` is a dense tensor like the keys that may serve as scratch.
        """

    @abstractmethod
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
        """Fills the gradients that are not None. They are dense, and scratch until then."""
