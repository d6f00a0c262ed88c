"""A GroupNorm or BatchNorm with its activation, and GELU with dropout."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, gelu, group_norm

from ..backends.program import Program
from ..backends.stages import Backend, Formula, Walk
from ..patches import Axis, Grid, is_channels_last
from ..precision import compute_type
from .operator import Operator

# The number of groups that stands for a BatchNorm.
OVER_BATCH = 0

_CLAMPED = Formula.NORM, Formula.NORM_SUMS, Formula.NORM_BACKWARD
_WITH_GELU = Formula.NORM_GELU, Formula.NORM_GELU_SUMS, Formula.NORM_GELU_BACKWARD


def activate(x: Tensor, activation: str | None) -> Tensor:
    return x if activation is None else {"relu": torch.relu, "gelu": gelu}[activation](x)


class _Sets(NamedTuple):
    """x as sets with statistics of their own: each item of the batch, or the whole batch."""

    x: Tensor
    groups: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """Sets, groups in a set, channels in a group."""
        batch, channels = self.x.shape[:2]
        return (batch, self.groups, channels // self.groups) if self.groups else (1, channels, 1)

    @property
    def share(self) -> float:
        """One element's share of its group."""
        return self.shape[0] * self.shape[1] / self.x.numel()

    def walk(
        self,
        formula: Formula,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor] = (),
        by_group: bool = False,
        **operands: Any,
    ) -> Walk:
        """A walk with a patch for each channel of each set, or for each group."""
        (batch, channels, *sizes), (sets, _, together) = self.x.shape, self.shape
        length = together if by_group else 1
        axes = [Axis(batch, sets, batch // sets), Axis(channels, channels // length, length)]
        grid = Grid([*axes, *[Axis(size, 1, size) for size in sizes]])
        order = list(range(self.x.ndim))
        if is_channels_last(self.x.stride()):
            order.append(order.pop(1))
        inputs, outputs = ([x.permute(order) for x in each] for each in (inputs, outputs))
        return Walk(formula, grid.permuted(order), inputs, outputs, **operands)

    def by_channel(self, values: Tensor) -> Tensor:
        return values.view(self.shape[1:]).expand(self.shape)

    def by_group(self, values: Tensor) -> Tensor:
        return values.view(*self.shape[:2], 1).expand(self.shape)


class Norm(Operator):
    """Saved: the groups' means and variances unless given; each channel's centre, scale, shift."""

    def reference(self, *arguments: Any) -> Tensor:
        x, weight, bias, mean, variance, groups, eps, activation = arguments
        if groups:
            return activate(group_norm(x.contiguous(), groups, weight, bias, eps), activation)
        return activate(
            batch_norm(x, mean, variance, weight, bias, mean is None, eps=eps), activation
        )

    def allocate(self, *arguments: Any) -> list[Tensor]:
        x, _, _, mean, _, groups, *_ = arguments
        (sets, groups, _), wide = _Sets(x, groups).shape, compute_type(x.dtype)
        statistics = x.new_empty(2, sets * groups if mean is None else 0, dtype=wide)
        return [torch.empty_like(x), statistics, x.new_empty(3, sets * x.shape[1], dtype=wide)]

    def record(self, backend: Backend, program: Program, results: Any, *arguments: Any) -> None:
        x, weight, bias, mean, variance, groups, eps, activation = arguments
        out, statistics, maps = results
        sets = _Sets(x, groups)
        if mean is None:
            # Two passes, since the mean of the squares less the squared mean can cancel.
            mean, variance = statistics
            pooled: dict[str, Any] = {"by_group": True, "scalars": [sets.share]}
            backend.walk(program, sets.walk(Formula.MEAN, [x], sums=[mean], **pooled))
            spread = sets.walk(
                Formula.VARIANCE, [x], coefficients=[mean], sums=[variance], **pooled
            )
            backend.walk(program, spread)
        parts = [*map(sets.by_group, (mean, variance)), *map(sets.by_channel, (weight, bias))]
        mapped = maps.view(3, *sets.shape).unbind()
        backend.walk(program, Walk.elementwise(Formula.NORM_MAP, parts, mapped, [eps]))
        (formula, _, _), floor = _formulas(activation)
        backend.walk(program, sets.walk(formula, [x], [out], coefficients=[*maps], scalars=floor))

    def record_backward(
        self, backend: Backend, program: Program, grad: Tensor, saved: Any, grads: Any, *rest: Any
    ) -> None:
        x, weight, _, _, given, groups, eps, activation = rest
        statistics, maps = saved
        grad_x, grad_weight, grad_bias = grads[:3]
        sets = _Sets(x, groups)
        (_, summing, backward), floor = _formulas(activation)
        sums, shares, pulls = program.empty((3, 2, *sets.shape), maps.dtype)
        group_pulls = program.empty((2, *sets.shape[:2], 1), maps.dtype)
        by_channel = sets.walk(
            summing, [x, grad], coefficients=[*maps], sums=[*sums.flatten(1)], scalars=floor
        )
        backend.walk(program, by_channel)
        # With one set, the sets' shares of the parameters' gradients need no adding up.
        wanted, single = (grad_bias, grad_weight), sets.shape[0] == 1
        outputs = [
            None if total is None else total.view(sets.shape) if single else share
            for total, share in zip(wanted, shares, strict=True)
        ]
        variance = statistics[1] if given is None else given
        pooled = Walk(
            Formula.NORM_PULLS,
            Grid.reducing(sets.shape, [2]),
            [*sums, sets.by_group(variance), sets.by_channel(weight)],
            outputs,
            sums=[*group_pulls.flatten(1)],
            scalars=[eps, sets.share if given is None else 0.0],
        )
        backend.walk(program, pooled)
        for total, share in zip(wanted, shares, strict=True):
            if total is not None and not single:
                backend.walk(program, Walk.summing(share.flatten(1), total))
        if grad_x is not None:
            if sets.shape[2] == 1:
                pulls = group_pulls
            else:
                program.call(Tensor.copy_, pulls, group_pulls)
            coefficients = [*maps, *pulls.flatten(1)]
            backend.walk(
                program,
                sets.walk(backward, [x, grad], [grad_x], coefficients=coefficients, scalars=floor),
            )


def _formulas(activation: str | None) -> tuple[tuple[Formula, Formula, Formula], list[float]]:
    """The forward, summing and backward formulas, and their scalars."""
    floor = 0.0 if activation == "relu" else -math.inf
    return _WITH_GELU if activation == "gelu" else _CLAMPED, [floor]


class MaskedGelu(Operator):
    """scale · gelu(x) where `keep` is True or absent, and zero elsewhere."""

    def reference(self, *arguments: Any) -> Tensor:
        x, keep, scale = arguments
        y = gelu(x) if scale == 1 else gelu(x) * scale
        return y if keep is None else torch.where(keep, y, 0)

    def allocate(self, *arguments: Any) -> list[Tensor]:
        return [torch.empty_like(arguments[0])]

    def record(self, backend: Backend, program: Program, results: Any, *arguments: Any) -> None:
        x, keep, scale = arguments
        backend.walk(program, _masked(Formula.GELU, [x], results[0], keep, scale))

    def record_backward(
        self, backend: Backend, program: Program, grad: Tensor, saved: Any, grads: Any, *rest: Any
    ) -> None:
        x, keep, scale = rest
        backend.walk(program, _masked(Formula.GELU_BACKWARD, [x, grad], grads[0], keep, scale))


def _masked(
    formula: Formula, inputs: list[Tensor], out: Tensor, keep: Tensor | None, scale: float
) -> Walk:
    if keep is None:
        return Walk.elementwise(formula, inputs, [out], [scale])
    walk = Walk.elementwise(formula, [*inputs, keep], [out], [scale])
    return replace(walk, inputs=walk.inputs[:-1], mask=walk.inputs[-1])


NORM = Norm(
    "norm",
    ["Tensor x", "Tensor weight", "Tensor bias", "Tensor? mean", "Tensor? variance"],
    ["int groups", "float eps", "str? activation"],
)
MASKED_GELU = MaskedGelu("masked_gelu", ["Tensor x", "Tensor? keep"], ["float scale"])
