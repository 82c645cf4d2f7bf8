"""Run a benchmark or study by name."""

import argparse
import importlib
import sys

STUDIES = {
    "learner": "how close the private weights come to the optimum, on Fashion-MNIST",
    "speed": "the time and memory of a private step, beside a plain one and Opacus's",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        epilog="\n".join(f"  {name:<12} {summary}" for name, summary in STUDIES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=STUDIES, help="the study; add --help after it for its options")
    name = parser.parse_args(sys.argv[1:2]).name
    importlib.import_module(f"experiments.{name}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
