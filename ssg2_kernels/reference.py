"""The operators in plain PyTorch, in the paper's einsum form.

They define the results, serve where no fused back end can, and are the benchmarks' baseline.
Matrix products run in the inputs' type and all else in float32 or wider. Arguments are not checked.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .patches import Patches, patch_counts, patch_lengths
from .precision import compute_type, negligible, without_autocast


def d2s(x: Tensor) -> Tensor:
    """The second derivative of sigmoid(-x)."""
    wide = _widen(x)
    # Each factor keeps its relative accuracy both near zero and in the tails.
    tail = torch.sigmoid(-wide.abs())
    return (torch.tanh(0.5 * wide) * torch.addcmul(tail, tail, tail, value=-1)).to(x.dtype)


def hamacher_tnorm(a: Tensor, b: Tensor, gamma: float = 1e-5) -> Tensor:
    """The Hamacher product, a fuzzy intersection."""
    return _tnorm(_widen(a), _widen(b), gamma).to(torch.promote_types(a.dtype, b.dtype))


def hamacher_tconorm(a: Tensor, b: Tensor, gamma: float = 1e-5) -> Tensor:
    """The Hamacher sum, a fuzzy union."""
    x, y = _widen(a), _widen(b)
    small = x + y < 1
    # Each form cancels where the other is used. Zeroing the product keeps the unused one finite.
    product = torch.where(small, x * y, 0)
    near_zero = (x + y - (2 - gamma) * product) / (1 - (1 - gamma) * product)
    result = torch.where(small, near_zero, 1 - _tnorm(1 - x, 1 - y, gamma))
    return result.to(torch.promote_types(a.dtype, b.dtype))


def patch_tanimoto_similarity(
    q: Tensor, k: Tensor, patches: Patches, *, smooth: float = 1e-5, depth: float = 0
) -> Tensor:
    """The Tanimoto similarity of every query patch with every key patch, [B, Pq, Pk]."""
    rows = _to_rows(q, patches), _to_rows(k, patches)
    return _similarity(*rows, q.dtype, smooth, depth).to(q.dtype)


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
    activation: Callable[[Tensor], Tensor] = d2s,
) -> Tensor:
    """Patch Tanimoto Attention. `activation` stands in for d2s, for ablations."""

    def activated_rows(x: Tensor) -> Tensor:
        x = activation(_widen(x))
        return _to_rows(x + shift if shift else x, patches)

    similarity = _similarity(activated_rows(q), activated_rows(k), q.dtype, smooth, depth)
    if isinstance(weight, Tensor) and q.is_cuda and torch.compiler.is_compiling():
        # On a GPU the compiler fuses this into the similarity, which it cannot do with a product.
        gates = (weight.to(similarity.dtype)[:, None] * similarity).sum(1)
    elif isinstance(weight, Tensor):
        # A batched product, which autocast would narrow, but which needs no P×P temporary.
        with without_autocast(q):
            weights = weight.to(similarity.dtype).expand(q.shape[0], 1, -1)
            gates = torch.bmm(weights, similarity).squeeze(1)
    else:
        gates = similarity.sum(1)
        gates = gates / max(similarity.shape[1], 1) if weight is None else gates * weight
    if bias is not None:
        gates = gates + bias.reshape(()).to(gates.dtype)

    blocks = _to_blocks(v, patches)
    gate_shape = [n for count in patch_counts(v.shape, patches) for n in (count, 1)]
    gated = activation(blocks * gates.reshape(v.shape[0], *gate_shape)).to(v.dtype)
    return _from_blocks(gated, v.shape)


def tanimoto_loss(
    pred: Tensor,
    target: Tensor,
    dim: int | Sequence[int] = (-2, -1),
    *,
    depth: float = 0,
    mask: Tensor | None = None,
) -> Tensor:
    """The Tanimoto loss with complement, averaged over the axes that are not in `dim`."""
    axes = [dim] if isinstance(dim, int) else list(dim)
    p, t = _widen(pred), _widen(target)
    not_t = 1 - t
    if mask is not None:
        p, t, not_t = (torch.where(mask, x, 0) for x in (p, t, not_t))
    error = 2.0**depth * (p - t).square().sum(axes)

    def distance(overlap: Tensor) -> Tensor:
        total = error + overlap
        empty = total.abs() < negligible(total.dtype)
        return torch.where(empty, 1, error / torch.where(empty, 1, total))

    losses = (distance((p * t).sum(axes)) + distance(((1 - p) * not_t).sum(axes))) / 2
    if mask is None:
        return losses.sum() / max(losses.numel(), 1)
    counted = mask.expand(p.shape).any(axes)
    return torch.where(counted, losses, 0).sum() / counted.sum().clamp(min=1)


def _widen(x: Tensor) -> Tensor:
    return x.to(compute_type(x.dtype))


def _tnorm(a: Tensor, b: Tensor, gamma: float) -> Tensor:
    product = a * b
    denominator = gamma + (1 - gamma) * (a + b - product)
    return product / (denominator if gamma else torch.where(denominator == 0, 1, denominator))


def _similarity(q: Tensor, k: Tensor, dtype: torch.dtype, smooth: float, depth: float) -> Tensor:
    alpha = 2.0**depth
    overlap = _widen(torch.einsum("bid,bjd->bij", q.to(dtype), k.to(dtype)))
    q_norms, k_norms = (alpha * _widen(x).square().sum(-1) for x in (q, k))
    norms = q_norms[:, :, None] + (k_norms + smooth)[:, None, :]
    denominator = torch.sub(norms, overlap, alpha=2 * alpha - 1)
    if not smooth:
        denominator = torch.where(denominator == 0, math.inf, denominator)
    return (overlap + smooth) / denominator


def _to_blocks(x: Tensor, patches: Patches) -> Tensor:
    """Pads x to whole patches and splits each axis: [B, count, length, count, length, ...]."""
    cuts = list(zip(patch_counts(x.shape, patches), patch_lengths(x.shape, patches)))  # noqa: B905
    overhang = [count * length - x.shape[1 + axis] for axis, (count, length) in enumerate(cuts)]
    if any(extra != 0 for extra in overhang):
        x = pad(x, [n for extra in reversed(overhang) for n in (0, extra)])
    return x.reshape(x.shape[0], *[n for cut in cuts for n in cut])


def _from_blocks(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = [blocks.shape[axis] * blocks.shape[axis + 1] for axis in range(1, blocks.ndim, 2)]
    return blocks.reshape(shape[0], *sizes)[tuple(slice(size) for size in shape)]


def _to_rows(x: Tensor, patches: Patches) -> Tensor:
    """[B, P, D]: one row for each patch."""
    blocks = _to_blocks(x, patches)
    rows = blocks.permute(0, *range(1, blocks.ndim, 2), *range(2, blocks.ndim, 2))
    return rows.flatten(1 + len(patches)).flatten(1, len(patches))
