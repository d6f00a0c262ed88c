"""Declares Triton kernels and launches them from a program."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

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
        **named: Any,
    ) -> None:
        self.function, self.grid = function, (blocks, 1, 1)
        self.options = {"num_warps": warps, "num_stages": stages}
        if _spills_for_occupancy():
            self.options["maxnreg"] = min(255, 2048 // warps)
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
            if isinstance(value, tuple) and any(isinstance(x, Tensor) for x in value)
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
        self.launcher(*self.grid, frame.stream, *self.handles, *values)

    def _realise(self, value: Any, frame: GpuFrame) -> Any:
        if isinstance(value, Tensor):
            return self.program.realise(value)(frame)
        if type(value) is tuple:
            return tuple(self._realise(item, frame) for item in value)
        return value
