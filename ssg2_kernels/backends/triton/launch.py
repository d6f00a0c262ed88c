"""Declares Triton kernels and launches them from a program."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import GpuFrame
from ..program import Program


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` that specialises only on the alignment of the named pointers.

    Sizes then cause no new compilations; the kernels get them in units that show their alignment.
    """

    def declare(function: Callable[..., None]) -> Any:
        general = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if name not in aligned and parameter.annotation is not tl.constexpr
        ]
        return triton.jit(function, do_not_specialize=general)

    return declare


def _disguise(value: Any) -> Any:
    """Triton specialises on a tuple's integers being 1 or multiples of 16; 2n + 3 never is."""
    if type(value) is tuple:
        return tuple(2 * item + 3 if type(item) is int else _disguise(item) for item in value)
    return value


@triton.jit
def integers(disguised: tl.tuple) -> tl.tuple:
    """The integers that were passed in a tuple."""
    result = ()
    for i in tl.static_range(len(disguised)):
        result = result + ((disguised[i] >> 1) - 1,)
    return result


def _spills_for_occupancy() -> bool:
    """NVIDIA's assembler does, unless it is given a cap. Hopper's tiles are tuned without one."""
    if triton.knobs.runtime.interpret:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch != 90


class Blocks(NamedTuple):
    """A planned [items, rows, columns] tensor that the copy engine reads in tiles of this size."""

    tensor: Tensor
    rows: int
    columns: int

    def described(self, base: Any) -> TensorDescriptor:
        items, height, width = self.tensor.shape
        # A lone item's stride may be any, and the engine takes only aligned ones.
        row_stride = self.tensor.stride(1)
        strides = [self.tensor.stride(0) if items > 1 else height * row_stride, row_stride, 1]
        return TensorDescriptor(base, [items, height, width], strides, [1, self.rows, self.columns])


class _Address(NamedTuple):
    """All that a descriptor asks of its tensor."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


class Launch:
    """A step that launches a kernel. It takes the arguments that it names from `named`.

    They may be planned tensors, or tuples of them. The first launch goes through Triton's dispatch,
    which compiles. A plan fixes all that a kernel is specialised on, so later ones skip that, and
    with it most of their cost.
    """

    def __init__(
        self,
        program: Program,
        function: Any,
        blocks: int,
        warps: int,
        stages: int,
        registers: int = 0,
        **named: Any,
    ) -> None:
        self.function, self.grid = function, (blocks, 1, 1)
        self.options = {"num_warps": warps, "num_stages": stages}
        if _spills_for_occupancy():
            self.options["maxnreg"] = min(255, 2048 // warps)
        if registers:
            self.options["maxnreg"] = registers
        self.values = [_disguise(named[name]) for name in function.arg_names]
        self.program = program
        self.pointers = [
            (index, *program.locate(value))
            for index, value in enumerate(self.values)
            if isinstance(value, Tensor)
        ]
        self.pointer_tuples = [
            (index, [program.locate(x) for x in value])
            for index, value in enumerate(self.values)
            if type(value) is tuple and any(isinstance(x, Tensor) for x in value)
        ]
        self.described = [
            (index, value, *program.locate(value.tensor))
            for index, value in enumerate(self.values)
            if isinstance(value, Blocks)
        ]
        self.launcher: Callable[..., None] | None = None
        self.handles: tuple[Any, ...] = ()
        program.steps.append(self)

    def __call__(self, frame: GpuFrame) -> None:
        if self.launcher is None:
            real = [self._realise(value, frame) for value in self.values]
            compiled = self.function[self.grid](*real, **self.options)
            if frame.index is not None:
                # The Nones are the launch metadata and hooks, as in TorchInductor's launches.
                self.handles = compiled.function, compiled.packed_metadata, None, None, None
                self.launcher = compiled.run
            return
        values, addresses = self.values.copy(), frame.addresses
        for index, slot, offset in self.pointers:
            values[index] = addresses[slot] + offset
        for index, places in self.pointer_tuples:
            values[index] = tuple([addresses[slot] + offset for slot, offset in places])
        for index, blocks, slot, offset in self.described:
            values[index] = blocks.described(
                _Address(addresses[slot] + offset, blocks.tensor.dtype)
            )
        self.launcher(*self.grid, frame.stream, *self.handles, *values)

    def _realise(self, value: Any, frame: GpuFrame) -> Any:
        if isinstance(value, Tensor):
            return self.program.realise(value)(frame)
        if isinstance(value, Blocks):
            return value.described(self._realise(value.tensor, frame))
        if type(value) is tuple:
            return tuple(self._realise(item, frame) for item in value)
        return value
