"""Compares segmentation models on your data, at equal parameters, data and tuning."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

try:
    from comparison.options import StudyOptions
    from comparison.plots import draw_plots
    from comparison.results import write_results
    from comparison.study import Study
    from ssg2.api import InputError
    from ssg2.cli import add_options
    from ssg2.config import checked
    from ssg2.console import say
    from ssg2.processes import processes
    from ssg2.train import locked
except ModuleNotFoundError as error:
    sys.exit(f"The comparison needs {error.name}. Install the extra: pip install '.[baselines]'")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--out", required=True, type=Path, help="a study here is resumed")
    add_options(parser, StudyOptions)
    given = vars(parser.parse_args(arguments))
    folder = given.pop("out")
    try:
        if processes().num_processes > 1:
            raise InputError("a study runs in one process")
        study = Study(folder, checked(StudyOptions, given))
        with locked(folder):
            study.run()
            write_results(study)
            draw_plots(study)
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    say(f"results.csv, trials.csv, search.png, progress.png and errors.png are in {folder}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
