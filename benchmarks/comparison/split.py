"""Two thirds, a sixth and a sixth of each region's images."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ssg2.api import InputError

FEWEST = 3
POOLED = "other"


class Split(NamedTuple):
    """File names. `search` is a fifth of `training`, and `test` has each name's region."""

    training: list[str]
    search: list[str]
    validation: list[str]
    test: dict[str, str]


def split(names: Iterable[str], pattern: str | None) -> Split:
    parts = Split([], [], [], {})
    for region, members in _regions(sorted(names), pattern).items():
        random.Random(region).shuffle(members)
        sixth = max(round(len(members) / 6), 1)
        training = members[2 * sixth :]
        parts.test.update(dict.fromkeys(members[:sixth], region))
        parts.validation.extend(members[sixth : 2 * sixth])
        parts.training.extend(training)
        parts.search.extend(training[: max(round(len(training) / 5), 1)])
    return parts


def _regions(names: list[str], pattern: str | None) -> dict[str, list[str]]:
    """Regions too small to split are pooled; if the pool is too, it joins the smallest region."""
    if len(names) < FEWEST:
        raise InputError(f"a study needs at least {FEWEST} images, and there are {len(names)}")
    found = defaultdict(list)
    for name in names:
        found[_region(name, pattern)].append(name)
    regions = {region: own for region, own in sorted(found.items()) if len(own) >= FEWEST}
    if rest := [name for own in found.values() if len(own) < FEWEST for name in own]:
        name = POOLED
        if len(rest) < FEWEST:
            smallest = min(regions, key=lambda region: len(regions[region]))
            name, rest = f"{smallest}+{POOLED}", regions.pop(smallest) + rest
        regions.setdefault(name, []).extend(rest)
    return regions


def _region(name: str, pattern: str | None) -> str:
    stem = Path(name).stem
    if pattern is None:
        return "-".join(re.findall(r"[^\W\d_]+", stem)) or POOLED
    if not (match := re.search(pattern, stem)):
        raise InputError(f"--region {pattern!r} finds nothing in {name}")
    return match[match.lastindex or 0] or POOLED
