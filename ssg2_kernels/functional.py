"""The public functions: they check their arguments, follow autocast and call an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import checks
from .ops import attention, loss, pointwise
from .ops.shortcut import Arguments, prepares
from .patches import MAX_AXES, Patches, is_channels_last
from .precision import autocast, cast, compute_type


def d2s(x: Tensor) -> Tensor:
    """The attention's activation: the second derivative of sigmoid(-x), odd and within ±√3/18."""
    if isinstance(x, Tensor) and x.ndim > MAX_AXES:
        checks.floating(x=x)
        return _d2s(x.flatten()).view(x.shape)
    return _d2s(x)


def hamacher_tnorm(a: Tensor | float, b: Tensor | float, gamma: float = 1e-5) -> Tensor:
    """Fuzzy intersection, ab / (γ + (1 - γ)(a + b - ab)). Broadcasts like `torch.mul`."""
    return _hamacher(_tnorm, a, b, gamma)


def hamacher_tconorm(a: Tensor | float, b: Tensor | float, gamma: float = 1e-5) -> Tensor:
    """Fuzzy union, 1 - tnorm(1 - a, 1 - b). Broadcasts like `torch.mul`."""
    return _hamacher(_tconorm, a, b, gamma)


def patch_tanimoto_similarity(
    q: Tensor, k: Tensor, patches: Patches, *, smooth: float = 1e-5, depth: float = 0
) -> Tensor:
    """The Tanimoto similarity of every patch of `q` with every patch of `k`, as [B, Pq, Pk].

    The arguments are those of `patch_tanimoto_attention`. No activation is applied.
    """
    return _similarity(q, k, _frozen(patches), smooth, depth)


def patch_tanimoto_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    patches: Patches,
    weight: Tensor | float | None = None,
    bias: Tensor | None = None,
    *,
    smooth: float = 1e-5,
    depth: float = 0,
    shift: float = 0.0,
) -> Tensor:
    """Gates each patch of `v` by how similar its key patch is to the query patches.

        T = similarity(d2s(q) + shift, d2s(k) + shift)
        out_j = d2s((bias + Σ_i weight_i · T_ij) · v_j)

    Args:
        q, k, v: [B, ...]. `k` and `v` have one shape; `q` may differ along a `None` axis.
        patches: for each axis after the batch axis, how many patches it is cut into. `None` is
            one patch for each index. Sizes need not divide: the overhang counts as zero.
        weight: `None` for the mean over queries, a number (1.0 is the sum) or a [Pq] tensor.
        bias: a tensor of one element.
        smooth: added to the similarity's numerator and denominator.
        depth: sharpens the similarity, by weighting the patches' distance with 2^depth.
        shift: added to the activated queries and keys.

    Returns:
        A tensor with the shape and type of `v`.
    """
    per_query, scale = (weight, None) if isinstance(weight, Tensor) else (None, weight)
    return _attention(q, k, v, per_query, bias, _frozen(patches), smooth, depth, shift, scale)


def tanimoto_loss(
    pred: Tensor,
    target: Tensor,
    dim: int | Sequence[int] = (-2, -1),
    *,
    depth: float = 0,
    mask: Tensor | None = None,
) -> Tensor:
    """1 - (T(pred, target) + T(1 - pred, 1 - target)) / 2, averaged over the slices.

    Args:
        pred, target: memberships in [0, 1], of one shape.
        dim: the axes that T sums over; each index of the other axes is one slice.
        depth: sharpens the loss, by weighting the squared error with 2^depth.
        mask: bool, broadcast to `pred`; False is ignored. A wholly ignored slice leaves the mean.

    Returns:
        A scalar, in float32 for half-precision inputs. It is 0 if no slice counts.
    """
    return _loss(pred, target, mask, _frozen(dim), depth)


@prepares(pointwise.D2S)
def _d2s(x: Tensor) -> Arguments:
    checks.floating(x=x)
    return (x,)


def _fuzzy(a: Tensor, b: Tensor, gamma: float) -> Arguments:
    checks.floating(a=a, b=b)
    checks.broadcastable(a, b)
    gamma = checks.number("gamma", gamma, 0)
    # As in torch.mul, a tensor without axes does not widen one that has some.
    ranked = [x.dtype for x in (a, b) if x.ndim] or [a.dtype, b.dtype]
    dtype = torch.promote_types(ranked[0], ranked[-1])
    return cast(a, dtype), cast(b, dtype), gamma


_tnorm, _tconorm = prepares(pointwise.TNORM)(_fuzzy), prepares(pointwise.TCONORM)(_fuzzy)


@prepares(attention.SIMILARITY)
def _similarity(q: Tensor, k: Tensor, patches: Patches, smooth: float, depth: float) -> Arguments:
    checks.floating(q=q, k=k)
    q, k = autocast(q, k)
    checks.same_type(q=q, k=k)
    patches = checks.patch_grid(patches)
    checks.comparable(q, k, patches)
    return q, k, *_comparison(k, patches, smooth, depth)


@prepares(attention.ATTENTION)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    patches: Patches,
    smooth: float,
    depth: float,
    shift: float,
    scale: float | None,
) -> Arguments:
    learned = {} if weight is None else {"weight": weight}
    if bias is not None:
        learned["bias"] = bias
    checks.floating(q=q, k=k, v=v, **learned)
    q, k, v = autocast(q, k, v)
    checks.same_type(q=q, k=k, v=v)
    checks.same_shape(k=k, v=v)
    patches = checks.patch_grid(patches)
    queries = checks.comparable(q, k, patches)
    wide = compute_type(q.dtype)
    if weight is not None:
        if weight.shape != (queries,):
            raise ValueError(
                f"weight must have shape ({queries},), one value for each query patch, "
                f"not {tuple(weight.shape)}"
            )
        weight = cast(weight, wide)
    if scale is not None:
        scale = checks.number("weight", scale)
    if bias is not None:
        if bias.numel() != 1:
            raise ValueError(f"bias must have one element, not shape {tuple(bias.shape)}")
        bias = cast(bias, wide)
    comparison = _comparison(k, patches, smooth, depth)
    shift = checks.number("shift", shift)
    return q, k, v, weight, bias, *comparison, shift, scale


@prepares(loss.LOSS)
def _loss(
    pred: Tensor, target: Tensor, mask: Tensor | None, dim: int | Sequence[int], depth: float
) -> Arguments:
    checks.floating(pred=pred, target=target)
    checks.same_shape(pred=pred, target=target)
    axes = checks.reduced_axes(dim, pred.ndim)
    depth = checks.number("depth", depth, 0, checks.MAX_DEPTH)
    if mask is not None:
        checks.mask_fits(mask, pred)
    dtype = torch.promote_types(pred.dtype, target.dtype)
    pred, target = cast(pred, dtype), cast(target, dtype)
    if pred.ndim > MAX_AXES:
        mask = None if mask is None else _as_slices(mask.expand(pred.shape), axes)
        pred, target, axes = _as_slices(pred, axes), _as_slices(target, axes), [1]
    return pred, target, mask, tuple(axes), depth


def _frozen(values: Any) -> Any:
    return tuple(values) if isinstance(values, list) else values


def _hamacher(
    operator: Callable[..., Tensor], a: Tensor | float, b: Tensor | float, gamma: float
) -> Tensor:
    a, b = _operand("a", a, b), _operand("b", b, a)
    if a.ndim > MAX_AXES or b.ndim > MAX_AXES:
        left, right = torch.broadcast_tensors(*_fuzzy(a, b, gamma)[:2])
        return operator(left.flatten(), right.flatten(), gamma).view(left.shape)
    return operator(a, b, gamma)


def _operand(name: str, value: Tensor | float, other: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(other, Tensor):
        raise TypeError("at least one of a and b must be a tensor")
    return other.new_full((), checks.number(name, value))


def _comparison(
    k: Tensor, patches: Patches, smooth: float, depth: float
) -> tuple[tuple[int, ...], bool, float, float]:
    """The operators' options that say how patches are compared."""
    return (
        tuple([count or attention.EACH_INDEX for count in patches]),
        is_channels_last(k.stride()),
        checks.number("smooth", smooth, 0),
        checks.number("depth", depth, 0, checks.MAX_DEPTH),
    )


def _as_slices(x: Tensor, reduced: list[int]) -> Tensor:
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    return x.permute(*kept, *reduced)[None].flatten(1 + len(kept)).flatten(0, len(kept))
