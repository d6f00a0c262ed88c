"""Tile sizes and memory budgets of the GPU back ends. A table, so that no first call autotunes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor


class ProductTile(NamedTuple):
    """A Triton matrix product's tile, warps and pipeline stages.

    A thread takes `piece` entries through the epilogue at a time.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    piece: int = 16


_MODEST, _MODEST_NARROW = ProductTile(64, 64, 32, 4, 2), ProductTile(64, 32, 0, 4, 2)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The defaults fit every supported GPU, down to AMD's 64 KiB of shared memory."""

    # A larger temporary is made in panels. Both budgets grow with the inputs, up to a point.
    pulls_bytes: int = 64 << 20
    product_bytes: int = 16 << 20
    # A pass that sums over a patch gives a block at most this much of one tensor.
    segment_bytes: int = 128 << 10
    # A pass takes enough neighbouring patches together to read this many adjacent bytes.
    adjacent_bytes: int = 512
    # Triton only. A `shallow` product is bound by memory; a `small` one would not fill the others.
    walk_bytes: int = 4 << 10
    walk_warps: int = 8
    gram: ProductTile = _MODEST
    gram_backward: ProductTile = _MODEST
    small: ProductTile = _MODEST
    project: ProductTile = _MODEST
    project_shallow: ProductTile = _MODEST
    # Rows of at most this many bytes are `narrow`: that tile holds them whole, as its depth.
    narrow_bytes: int = 256
    narrow: ProductTile = _MODEST_NARROW

    def pulls_budget(self, keys: Tensor) -> int:
        return min(max(self.pulls_bytes, 3 * keys.nbytes), 8 * self.pulls_bytes)

    def product_budget(self, keys: Tensor) -> int:
        """For a matrix product's wide result."""
        return min(max(self.product_bytes, keys.nbytes // 2), 16 * self.product_bytes)


_PRODUCTS = ("gram", "gram_backward", "small", "project", "project_shallow", "narrow")


def _all_products(tile: ProductTile) -> Tiles:
    fields: dict[str, Any] = dict.fromkeys(_PRODUCTS, tile)
    return Tiles(**fields)


# By architecture (None for any) and bytes in an element.
_TABLE: dict[tuple[Hashable, int], Tiles] = {
    (None, 8): _all_products(ProductTile(32, 32, 16, 4, 2)),
    (None, 4): dataclasses.replace(
        _all_products(ProductTile(64, 64, 16, 4, 3)), narrow=ProductTile(32, 32, 0, 4, 2)
    ),
    (None, 2): Tiles(
        gram=ProductTile(128, 128, 32, 8, 3),
        gram_backward=ProductTile(128, 64, 32, 8, 3),
        project=ProductTile(128, 64, 32, 8, 3),
    ),
    (90, 4): Tiles(gram=ProductTile(128, 128, 32, 8, 3), project=ProductTile(128, 128, 32, 8, 3)),
    (90, 2): Tiles(
        gram=ProductTile(128, 256, 64, 8, 4),
        gram_backward=ProductTile(128, 128, 64, 4, 3, piece=32),
        small=ProductTile(64, 64, 64, 4, 4),
        project=ProductTile(128, 256, 64, 8, 4),
        project_shallow=ProductTile(128, 64, 32, 4, 4),
        narrow=ProductTile(32, 64, 0, 2, 3),
    ),
}

_overrides: tuple[tuple[str, Any], ...] = ()


def choose(architecture: Hashable, itemsize: int) -> Tiles:
    tiles = _TABLE.get((architecture, itemsize), _TABLE[None, itemsize])
    if architecture is None:  # AMD's warps are twice as wide, and a thread should load 16 bytes.
        tiles = dataclasses.replace(tiles, walk_warps=tiles.walk_warps // 2)
    return dataclasses.replace(tiles, **dict(_overrides))


def overrides() -> Hashable:
    return _overrides


@contextlib.contextmanager
def override(**fields: Any) -> Iterator[None]:
    """Replaces fields of every `Tiles`, in all threads. For sweeps and tests."""
    global _overrides
    previous, _overrides = _overrides, (*_overrides, *fields.items())
    try:
        yield
    finally:
        _overrides = previous
