"""The kernels that a GPU back end supplies, and what they work on. `panels.py` puts them in order.

The stages pack patches into rows, so that their dot products are one matrix product, and turn that
into similarities. Backward, they turn it into `pulls` (see `tanimoto` in `csrc/formulas.h`), whose
product with the other side's rows is most of a side's gradient.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import tiles
from .program import Frame, Program
from .stages import Backend, Side, Walk
from .tiles import Tiles

ALL = slice(0, None)
# Rows and pulls are zero-padded to a multiple of this, which the matrix units need.
PADDING = 16
# A kernel adds up this many partial sums itself. More get a launch of their own.
MAX_PARTS = 8


class Encoding(NamedTuple):
    """row = gain · (activation + offset), where `centre` is what was taken off, times the gain."""

    activate: bool
    gain: float
    offset: float
    centre: float


class Packing(NamedTuple):
    """A side and its rows, [B, P, padded D]. With `measure`, packing fills its statistics."""

    side: Side
    rows: Tensor
    measure: bool


class Strip(NamedTuple):
    """Some patches of some items of a side. `first` numbers the first within the whole batch.

    Tensors start with the axes [items, patches]. The upstream gradient of a similarity, or its
    weight in a gate, is the product of the two sides' `factors`.
    """

    side: Side
    first: int
    rows: Tensor | None
    squares: Tensor
    lifts: Tensor
    factors: Tensor | None

    def part(self, items: slice, some: slice) -> Strip:
        first = self.first + items.start * self.side.patches + some.start
        rows, factors = (None if x is None else x[items, some] for x in (self.rows, self.factors))
        squares, lifts = self.squares[items, some], self.lifts[items, some]
        return Strip(self.side, first, rows, squares, lifts, factors)


class Panel(NamedTuple):
    """A block of keys by queries. `scale` multiplies the strips' factors."""

    keys: Strip
    queries: Strip
    alpha: float
    smooth: float
    scale: float

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.keys.squares.shape, self.queries.squares.shape[1])  # type: ignore[return-value]

    @property
    def dtype(self) -> torch.dtype:
        return self.keys.side.tensor.dtype

    def part(self, items: slice, keys: slice = ALL, queries: slice = ALL) -> Panel:
        return self._replace(
            keys=self.keys.part(items, keys), queries=self.queries.part(items, queries)
        )


class Slopes(NamedTuple):
    """What a panel's backward epilogue makes, each times `boost` if there is one.

    `pulls` is [items, keys, padded queries] in the inputs' type. The sums are wide and partial, as
    [parts, 1 or 2, items, patches]: the factor of a patch's own row, and for centred rows Σ growth.
    The weights' gradient is [parts, items, queries], and not boosted. What is None is not wanted.
    """

    pulls: Tensor | None
    key_sums: Tensor | None
    query_sums: Tensor | None
    weight_sums: Tensor | None
    boost: Tensor | None
    centred: bool


class Projection(NamedTuple):
    """One strip's gradient: `pulls` [items, own, other] times `rows` [items, other, padded D]."""

    own: Strip
    pulls: Tensor
    rows: Tensor
    sums: Tensor
    boost: Tensor | None
    grad: Tensor


class Chip(NamedTuple):
    architecture: Hashable
    processors: int


class GpuFrame(Frame):
    """Adds the device's index, which is None in an emulator, and the caller's stream on it."""

    def __init__(self, tensors: list[Tensor | None], device: torch.device) -> None:
        super().__init__(tensors, device)
        self.index: int | None = device.index
        self.stream = 0 if self.index is None else torch._C._cuda_getCurrentRawStream(self.index)


class GpuKernels(Backend):
    device_type = "cuda"

    def settings(self) -> Hashable:
        return tiles.overrides()

    def chip(self, device: torch.device) -> Chip:
        if device.type != "cuda":  # The kernels are being emulated.
            return Chip(None, 4)
        properties = torch.cuda.get_device_properties(device)
        capability = None if torch.version.hip else 10 * properties.major + properties.minor
        return Chip(capability, properties.multi_processor_count)

    def tiles(self, program: Program, dtype: torch.dtype) -> Tiles:
        return tiles.choose(self.chip(program.device).architecture, dtype.itemsize)

    @abstractmethod
    def launch_walk(self, program: Program, walk: Walk, together: int, segments: int) -> None:
        """Runs a merged walk whose sums are [segments, patches].

        A block takes one segment of at least `together` neighbouring patches, a power of two.
        """

    @abstractmethod
    def launch_pack(
        self,
        program: Program,
        packings: Sequence[Packing],
        encoding: Encoding,
        together: int,
        segments: int,
    ) -> None:
        """Packs one or two merged sides, whose statistics are [segments, patches]."""

    @abstractmethod
    def compare(
        self, program: Program, panel: Panel, gram: Tensor | None, bias: Tensor | None, out: Tensor
    ) -> None:
        """Fills `gram`, and `out`: gates [items, keys] or similarities [items, keys, queries]."""

    @abstractmethod
    def slope_parts(self, program: Program, panel: Panel, kept: bool) -> tuple[int, int]:
        """How many partial sums `launch_slopes` makes for a key, and for a query."""

    @abstractmethod
    def launch_slopes(
        self,
        program: Program,
        panel: Panel,
        gram: Tensor | None,
        upstream: Tensor | None,
        slopes: Slopes,
    ) -> None:
        """Fills `slopes`, from the kept `gram` or else from the rows.

        `upstream`, [items, keys, queries], stands in for the strips' factors.
        """

    @abstractmethod
    def project(self, program: Program, projection: Projection, encoding: Encoding) -> None:
        """Fills a strip's part of the gradient."""

    def is_narrow(self, program: Program, side: Side) -> bool:
        """Whether the side's rows are short enough for `project_narrow`, which is optional."""
        return False

    def project_narrow(
        self,
        program: Program,
        panel: Panel,
        encoding: Encoding,
        boost: Tensor | None,
        grad: Tensor | None,
        grad_factors: Tensor | None,
    ) -> None:
        """Fills the gradients of a whole panel's keys and of their factors, storing no pulls."""
        raise NotImplementedError
