"""Registration and autograd, written once for all operators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import backends
from ..backends.program import Program
from ..backends.stages import Backend
from ..precision import compute_type, without_autocast
from . import planning

Tensors = Sequence[Tensor | None]
# Which tensors need gradients, or None in the forward pass.
Needs = tuple[bool, ...] | None

_LIBRARY = torch.library.Library("ssg2", "DEF")
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


class Operator(ABC):
    """A differentiable operator and its adjoint, as `ssg2::<name>` and `ssg2::<name>_backward`.

    Its arguments are `tensors` and then `options`, both in schema syntax. The forward operator
    returns the result and then whatever the backward one needs beside the arguments.
    """

    # Whether it has a matrix product, which decides the default back end on a GPU.
    multiplies = False

    def __init__(self, name: str, tensors: Sequence[str], options: Sequence[str] = ()) -> None:
        self.arity = len(tensors)
        arguments = ", ".join([*tensors, *options, "str backend"])
        self.forward_op = _define(name, arguments, self._run_forward, self._fake_forward)
        self.backward_op = _define(
            f"{name}_backward",
            f"Tensor grad, Tensor[] saved, bool[] needs, {arguments}",
            self._run_backward,
            self._fake_backward,
        )
        self._apply = _autograd_apply(self, name)
        _LIBRARY.impl(name, self._differentiable, "Autograd")

    @abstractmethod
    def reference(self, *arguments: Any) -> Tensor:
        """The result in plain PyTorch."""

    @abstractmethod
    def allocate(self, *arguments: Any) -> list[Tensor]:
        """Empty tensors for the result and for what is saved. Shapes may be symbolic."""

    @abstractmethod
    def record(self, backend: Backend, program: Program, results: Any, *arguments: Any) -> None:
        """Adds the stages that fill `results`."""

    @abstractmethod
    def record_backward(
        self, backend: Backend, program: Program, grad: Tensor, saved: Any, grads: Any, *rest: Any
    ) -> None:
        """Adds the stages that fill `grads`: one for each tensor argument, None if unwanted."""

    def allocate_gradient(self, tensor: Tensor, tensors: Tensors) -> Tensor:
        return torch.empty_like(tensor)

    def obstacle(self, *arguments: Any) -> str | None:
        """Why no fused back end can run this call, if that is so."""
        return None

    def __call__(self, *arguments: Any) -> Tensor:
        if self.fuses(*arguments):
            return self.results(*arguments)[0]
        if backends.current_backend() == "reference":
            return self.reference(*arguments)
        return self.accurate_reference(*arguments)

    def fuses(self, *arguments: Any) -> bool:
        """Whether a fused back end runs this call. Raises if one was named and cannot."""
        choice, first = backends.current_backend(), arguments[0]
        return (
            choice != "reference"
            and backends.can_fuse(choice, first.device, self.multiplies, self.obstacle(*arguments))
            and not needs_plain_pytorch()
            and first.numel() != 0
            and (self.arity == 1 or arguments[1] is None or arguments[1].numel() != 0)
        )

    def results(self, *arguments: Any) -> Sequence[Tensor]:
        """The result and what is saved, for a call that it `fuses`."""
        choice = backends.current_backend()
        if torch.compiler.is_compiling():
            return self.forward_op(*arguments, choice)
        tensors, options = arguments[: self.arity], (*arguments[self.arity :], choice)
        if not is_ordinary(tensors):
            return self.forward_op(*tensors, *options)
        return self.replay(planning.program_for(self, None, tensors, options), options, tensors)

    def replay(self, program: Program, options: Any, tensors: Tensors) -> Sequence[Tensor]:
        """Runs the forward pass's program on ordinary tensors."""
        if torch.is_grad_enabled():
            return self._apply(program, options, *tensors)
        return program(tensors)

    def accurate_reference(self, *arguments: Any) -> Tensor:
        """The reference as a stand-in for a fused back end, which never rounds a product."""
        first = arguments[0]
        wide = compute_type(first.dtype)
        widened = [
            x.to(wide) if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments
        ]
        with without_autocast(first):
            return self.reference(*widened).to(self.result_type(first.dtype))

    def result_type(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _differentiable(self, *arguments: Any) -> list[Tensor]:
        return list(self._apply(None, _hashable(arguments[self.arity :]), *arguments[: self.arity]))

    def _fake_forward(self, *arguments: Any) -> list[Tensor]:
        return self.allocate(*arguments[:-1])

    def _fake_backward(self, grad: Tensor, saved: Any, needs: Any, *arguments: Any) -> list[Tensor]:
        tensors = arguments[: self.arity]
        wanted = [x for x, need in zip(tensors, needs, strict=True) if need]
        return [self.allocate_gradient(x, tensors) for x in wanted]

    def _run_forward(self, *arguments: Any) -> list[Tensor]:
        tensors, options = arguments[: self.arity], _hashable(arguments[self.arity :])
        return planning.program_for(self, None, tensors, options)(tensors)

    def _run_backward(self, grad: Tensor, saved: Any, needs: Any, *arguments: Any) -> list[Tensor]:
        tensors = (*arguments[: self.arity], *saved, grad)
        options = _hashable(arguments[self.arity :])
        return planning.program_for(self, tuple(needs), tensors, options)(tensors)


def _hashable(options: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(option) if isinstance(option, list) else option for option in options)


def _define(name: str, arguments: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(f"{name}({arguments}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ssg2::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.ssg2, name).default


def needs_plain_pytorch() -> bool:
    """Whether a transform or an exporter is at work that cannot see inside a fused operator."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())
    )


def is_ordinary(tensors: Tensors) -> bool:
    """Whether the dispatcher would only pass a call on, at a third of a small call's time.

    It has work to do for modes, subclasses, lazily negated views and tensors without memory.
    """
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        return False
    try:
        for x in tensors:
            if x is not None and (
                type(x) not in _ORDINARY_TYPES or x.is_neg() or x.is_nested or not x.data_ptr()
            ):
                return False
    except RuntimeError:  # It has no storage.
        return False
    return tensors[0] is not None


def _autograd_apply(operator: Operator, name: str) -> Callable[..., tuple[Tensor, ...]]:
    arity = operator.arity

    def forward(ctx: Any, program: Any, options: Any, *tensors: Any) -> tuple[Tensor, ...]:
        if program is not None:
            result, *saved = program(tensors)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                result, *saved = operator.forward_op(*tensors, *options)
        ctx.save_for_backward(*tensors, *saved)
        ctx.options = options
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        return result, *saved

    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (2 + arity)
        needs, stored, options = ctx.needs_input_grad[2:], ctx.saved_tensors, ctx.options
        compiling = torch.compiler.is_compiling()
        if (
            torch.is_grad_enabled()
            or needs_plain_pytorch()
            or (not compiling and torch._C._functorch.is_legacy_batchedtensor(grad))
        ):
            grads = _reference_gradients(operator, grad, stored[:arity], needs, options[:-1])
        elif not compiling and is_ordinary(tensors := (*stored, grad)):
            grads = planning.program_for(operator, needs, tensors, options)(tensors)
        else:
            grads = operator.backward_op(grad, stored[arity:], needs, *stored[:arity], *options)
        remaining = iter(grads)
        return None, None, *[next(remaining) if need else None for need in needs]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # `Function.apply` only adds support for torch.func, whose calls go to the reference.
    return super(torch.autograd.Function, function).apply


def _reference_gradients(
    operator: Operator, grad: Tensor, tensors: Tensors, needs: Sequence[bool], options: Any
) -> Sequence[Tensor]:
    """Gradients that can themselves be differentiated or batched."""
    wanted = [index for index, need in enumerate(needs) if need]

    def result(*varied: Tensor) -> Tensor:
        arguments = dict(enumerate(tensors)) | dict(zip(wanted, varied, strict=True))
        return operator.accurate_reference(*arguments.values(), *options)

    return torch.func.vjp(result, *[tensors[index] for index in wanted])[1](grad)
