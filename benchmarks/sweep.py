"""Speed and accuracy on cases that are drawn from a seed, beside eager and compiled PyTorch."""

import argparse
import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

import harness
import measure
import report
from drawn.draws import DTYPES, Case, draw_cases
from drawn.races import AVX2, Outcome, run_race
from drawn.subjects import FUNCTIONS, LAYERS, SUBJECTS
from workloads import BASELINES, PASSES

ALLOCATORS = {"default": {}, "warm": measure.WARM_ALLOCATOR}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = harness.base_parser(__doc__)
    add, number = parser.add_argument, harness.positive
    add("--seed", type=number, default=1, help="default: %(default)s")
    add(
        "--cases",
        type=number,
        default=6,
        help="for each subject, and each of the attention's types; default: %(default)s",
    )
    add("--subjects", nargs="+", choices=SUBJECTS, default=[*FUNCTIONS, *LAYERS])
    add("--most-elements", type=number, default=1 << 23, help="in an input; default: 2^23")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="default: both")
    add("--passes", nargs="+", choices=PASSES, default=PASSES, help="default: both")
    add("--allocators", nargs="+", choices=ALLOCATORS, help="default: both on a CPU")
    add("--seconds", type=harness.seconds, default=0.5, help="least time to spend on a case")
    options = parser.parse_args(arguments)
    options.device = harness.chosen_device(parser, options.device)
    if options.most_elements < 4096:
        parser.error("--most-elements must be at least 4096")
    on_cpu = options.device.type == "cpu"
    options.allocators = options.allocators or list(ALLOCATORS)[: 1 + on_cpu]
    return options


def cases_of(subject: str, options: argparse.Namespace) -> list[Case]:
    count = options.cases * (len(DTYPES) if subject == "attention" else 1)
    drawn = draw_cases((options.seed, subject), options.most_elements)
    has_choice = (
        options.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )
    cases = itertools.islice((x for x in drawn if PASSES[x.backward] in options.passes), count)
    return [dataclasses.replace(case, avx2=case.avx2 and has_choice) for case in cases]


@contextlib.contextmanager
def process_with(variables: Mapping[str, str]) -> Iterator[ProcessPoolExecutor]:
    """The libraries and the allocator read their settings when a process starts."""
    with (
        mock.patch.dict(os.environ, variables),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        yield pool


def races(options: argparse.Namespace) -> Iterator[Outcome]:
    jobs = [(name, case) for name in options.subjects for case in cases_of(name, options)]
    for allocator, avx2 in itertools.product(options.allocators, (False, True)):
        with process_with(ALLOCATORS[allocator] | (AVX2 if avx2 else {})) as pool:
            for subject, case in jobs:
                if case.avx2 == avx2:
                    settings = options.baselines, options.device, options.seconds
                    yield pool.submit(run_race, subject, case, *settings).result()


def line(outcome: Outcome) -> str:
    case = outcome.case
    setting = [case.layout, case.dtype, "with backward" if case.backward else "forward"]
    flags = {"1 thread": case.one_thread, "AVX2": case.avx2, "warm": outcome.warm_allocator}
    setting += [name for name, chosen in flags.items() if chosen]
    figures = [f"{1000 * outcome.seconds['ours']:.3g} ms"] if "ours" in outcome.seconds else []
    figures += [f"{x:.2f}× {name}" for name in BASELINES if (x := outcome.speed_over(name))]
    if "ours" in outcome.errors:
        figures.append(f"error {outcome.errors['ours']:.1e}{'' if outcome.is_right else ' WRONG'}")
    figures += [f"{name} FAILED: {cause}" for name, cause in outcome.failures.items()]
    geometry = f"{list(case.shape)} in {list(case.patches)}"
    return f"{outcome.subject} {geometry}, {', '.join(setting)}: {', '.join(figures)}"


def summary(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """For each subject, and each of the attention's types: the geometric mean, and the worst."""
    rows = []
    for subject in dict.fromkeys(x.subject for x in outcomes):
        for types in [[name] for name in DTYPES] if subject == "attention" else [list(DTYPES)]:
            own = [x for x in outcomes if x.subject == subject and x.case.dtype in types]
            cells = []
            for baseline in BASELINES:
                speeds = [speed for x in own if (speed := x.speed_over(baseline))]
                both = (statistics.geometric_mean(speeds), min(speeds)) if speeds else ()
                cells += [f"{speed:.2f}×" for speed in both] or ["-", "-"]
            rows.append([subject, "all" if types[1:] else types[0], str(len(own)), *cells])
    return rows


def main(arguments: Sequence[str]) -> int:
    options, outcomes = parse(arguments), []
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"sweep-{options.device.type}-seed-{options.seed}.json"
    saved = {"arguments": arguments, "machine": measure.describe_machine(options.device)}
    for outcome in races(options):
        print(line(outcome), flush=True)
        outcomes.append(outcome)
        report.save_json(path, saved | {"outcomes": list(map(dataclasses.asdict, outcomes))})
    headings = [f"over {name}\n{figure}" for name in BASELINES for figure in ("mean", "worst")]
    for allocator in options.allocators:
        own = [x for x in outcomes if x.warm_allocator == (allocator == "warm")]
        title = f"\nSpeed with the {allocator} allocator"
        report.print_table(title, ["subject", "type", "cases", *headings], [summary(own)])
    print(f"Saved {path}")
    return int(not all(outcome.is_right for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
