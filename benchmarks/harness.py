"""The options and the run that the benchmarks share."""

from __future__ import annotations

import argparse
import functools
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import measure
import report
from report import Row
from ssg2_kernels import backends, checks
from ssg2_kernels.patches import Patches
from workloads import (
    BASELINES,
    PASSES,
    TRAINING,
    Contender,
    Workload,
    relative_error,
    rotation,
)

DTYPES = ("float64", "float32", "float16", "bfloat16")
MAX_SECONDS = 600


def positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to {MAX_SECONDS}")
    return float(text)


def shape(text: str) -> tuple[int, ...]:
    return tuple(positive(size) for size in text.split(","))


def patches(text: str) -> tuple[int | None, ...]:
    return tuple(None if count == "None" else positive(count) for count in text.split(","))


def base_parser(description: str | None) -> argparse.ArgumentParser:
    """The options of every benchmark. See `chosen_device`."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), help="default: the GPU if there is one")
    add("--out", type=Path, default=Path("benchmark-output"), help="default: %(default)s")
    return parser


def make_parser(description: str | None, cases: Sequence[str]) -> argparse.ArgumentParser:
    parser = base_parser(description)
    add = parser.add_argument
    add("--cases", nargs="+", choices=cases, default=cases, help="default: all")
    add("--shape", type=shape, help="your own input shape, such as 2,64,128,128")
    add("--patches", type=patches, help="one count for each axis after the batch, such as 4,8,8")
    add("--batch-multiples", nargs="+", type=positive, default=[1], metavar="N", help="default: 1")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    add("--channels-last", action="store_true", help="lay the inputs out channels-last")
    add("--backends", nargs="*", choices=backends.FUSED, help="default: all that are usable")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="default: both")
    add("--passes", nargs="+", choices=PASSES, default=PASSES, help="default: both")
    add(
        "--seconds",
        type=seconds,
        default=1.5,
        help="least time to spend timing each pass of a case",
    )
    add(
        "--warm",
        nargs=2,
        type=positive,
        metavar=("PART", "PARTS"),
        help="measure nothing; run that part of the work once, to fill the compilers' caches",
    )
    return parser


def chosen_device(parser: argparse.ArgumentParser, name: str | None) -> torch.device:
    has_gpu = torch.cuda.is_available()
    if name == "cuda" and not has_gpu:
        parser.error("PyTorch sees no GPU")
    return torch.device(name or ("cuda" if has_gpu else "cpu"))


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, with `device`, `dtype` and `backends` settled."""
    options = parser.parse_args()
    options.device = chosen_device(parser, options.device)
    on_gpu = options.device.type == "cuda"
    options.dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    asked, options.backends = options.backends, []
    for name in asked if asked is not None else ["triton", "cuda"] if on_gpu else ["cpu"]:
        try:
            backends.resolve(name, options.device)
        except backends.BackendUnavailableError as error:
            if asked:
                parser.error(str(error))
            print(f"Left out: {error}", file=sys.stderr)
        else:
            options.backends.append(name)
    if options.shape:
        # Three inputs, the output and their gradients.
        least = 8 * math.prod(options.shape) * max(options.batch_multiples) * options.dtype.itemsize
        if least > measure.capacity(options.device):
            parser.error(f"that shape does not fit in memory: it needs over {least >> 30:,} GiB")
    if options.shape and options.patches:
        _check_patches(parser, options.shape, options.patches)
    options.contenders = [*options.baselines, *options.backends]
    if not options.contenders:
        parser.error("there is nothing to measure")
    return options


def _check_patches(parser: argparse.ArgumentParser, sizes: Sequence[int], grid: Patches) -> None:
    x = torch.empty(sizes, device="meta")
    try:
        checks.comparable(x, x, grid)
    except ValueError as error:
        parser.error(str(error))


def placement(options: argparse.Namespace) -> dict[str, Any]:
    """The fields of a `Workload` that come straight from the options."""
    return {name: getattr(options, name) for name in ("dtype", "channels_last", "device")}


def warmed(
    workload: Workload, pass_name: str, names: Sequence[str], copies: list[list[torch.Tensor]]
) -> Iterator[tuple[str, Contender | str, list[torch.Tensor]]]:
    """Each contender after its first call, with the results; or why it failed, with none."""
    for name in names:
        contender = Contender(name, workload, pass_name, copies)
        try:
            results = contender.results()
        except Exception as error:  # Out of memory, or no compiler: the others can still run.
            traceback.print_exc(limit=-4)
            yield name, f"{type(error).__name__}: {str(error).strip()}".splitlines()[0], []
        else:
            measure.synchronize(workload.device)
            yield name, contender, results


def warm_part(jobs: Sequence[Callable[[], object]], part: int, parts: int) -> None:
    for job in jobs[part - 1 :: parts]:
        job()
        torch.cuda.empty_cache()


def warm(workload: Workload, pass_name: str, names: Sequence[str]) -> None:
    torch.compiler.reset()
    list(warmed(workload, pass_name, names, [workload.draw()]))
    measure.synchronize(workload.device)  # A fault on the GPU ends the process here.


def _memory_afresh(workload: Workload, names: dict[str, list[str]]) -> dict[Any, dict[str, int]]:
    """For a process that has yet to see the workload. `names` lists each pass's contenders."""
    torch.compiler.reset()
    copies = [workload.draw()]
    return {
        (pass_name, name): contender.memory()
        for pass_name in names
        for name, contender, _ in warmed(workload, pass_name, names[pass_name], copies)
        if isinstance(contender, Contender)
    }


def _exact(workload: Workload, tensors: list[torch.Tensor]) -> list[torch.Tensor] | None:
    try:
        return Contender("eager", workload, TRAINING, [[x.double() for x in tensors]]).results()
    except torch.OutOfMemoryError:
        return None


def _measure(
    workload: Workload,
    options: argparse.Namespace,
    ceilings: measure.Ceilings,
    elsewhere: Callable[..., Any],
) -> list[Row]:
    torch.compiler.reset()
    device, copies = workload.device, rotation(workload.draw())
    exact = _exact(workload, copies[0])
    rows: dict[tuple[str, str], Row] = {}
    timed: dict[str, list[str]] = {}
    for pass_name in options.passes:
        operations, elements = workload.costs[pass_name]
        moved_bytes = elements * workload.dtype.itemsize
        ready = {}
        for name, contender, results in warmed(workload, pass_name, options.contenders, copies):
            row = rows[pass_name, name] = Row(
                workload.case,
                workload.batch_multiple,
                workload.shape,
                workload.options,
                workload.in_means,
                pass_name,
                name,
                operations,
                moved_bytes,
                floor_seconds=ceilings.floor(operations, moved_bytes),
            )
            if isinstance(contender, str):
                row.failure = contender
            else:
                ready[name] = contender
                row.error = relative_error(results, exact) if exact else None
            results.clear()
        calls = {name: contender.call for name, contender in ready.items()}
        for name, timing in measure.time_interleaved(calls, device, options.seconds).items():
            rows[pass_name, name].seconds, rows[pass_name, name].spread = timing
            if device.type == "cuda":
                vars(rows[pass_name, name]).update(ready[name].memory())
                rows[pass_name, name].device_seconds = measure.device_time(calls[name], device)
        timed[pass_name] = list(ready)
    if device.type == "cpu" and measure.MemoryMeter.works_on(device):
        for key, memory in elsewhere(_memory_afresh, workload, timed).items():
            vars(rows[key]).update(memory)
    return list(rows.values())


def run(name: str, workloads: Sequence[Workload], options: argparse.Namespace) -> int:
    """Measures, prints and saves. Returns 1 if a fused back end failed."""
    if options.warm:
        jobs = [(w, pass_name) for pass_name in options.passes for w in workloads]
        warm_part([functools.partial(warm, *j, options.contenders) for j in jobs], *options.warm)
        return 0
    options.out.mkdir(parents=True, exist_ok=True)
    ceilings = measure.ceilings(options.device, options.dtype)
    results = report.Results(
        name,
        measure.describe_machine(options.device),
        str(options.dtype).removeprefix("torch."),
        options.channels_last,
        ceilings,
    )
    with measure.memory_process(options.device) as elsewhere:
        try:
            for workload in report.progress(workloads):
                results.rows += _measure(workload, options, ceilings, elsewhere)
                results.save(options.out)
        finally:  # A crash or an interrupt does not cost the earlier cases.
            if results.rows:
                results.print()
    print(f"Saved {results.save(options.out)}")
    report.save_chart(lambda: results.draw(options.out))
    return int(any(row.failure and row.contender not in BASELINES for row in results.rows))
