"""Run a benchmark or study by name."""

import argparse
import importlib

from mixmin.commands.terminal import choose
from mixmin.errors import InputError

STUDIES = {
    "audits": "the published audit, how sharp ours is, and which planted bugs it catches",
    "advice": "the advice of mixmin check, against the learner and the composition study",
    "architectures": "seven bodies under a private head, on chest X-rays",
    "baselines": "every way of choosing a mixture, on chest X-rays or on your own config",
    "composition": "parallel against sequential composition, by units and share",
    "enron": "every way of choosing a mixture, on Enron's mail with a guarantee for each sender",
    "hospitals": "pneumonia, trained at one hospital and tested at the other",
    "input_shift": "weights from labels alone and from inputs too, on Kermany against NIH",
    "proxy_budget": "how long a trained proxy has to train",
    "rare": "rare targets that are not among the sources, on Fashion-MNIST",
    "recipe": "from the published recipe to our defaults, one departure at a time",
    "starts": "where to start DP finetuning, and how much of the model to train",
    "learner": "how close the private weights come to the optimum, on Fashion-MNIST, X-rays and mail",
}
BENCHMARKS = {
    "quotes": "how much quoted mail is left in replies, and how much of their own text is lost",
    "scale": "time and peak memory of a whole run, on ten times the images and the emails",
    "speed": "the time and memory of a private step, beside a plain one and Opacus's",
}
LEAGUE = {"league": "mixmin beside public data alone, tuned Opacus and no privacy, on every task"}
COMMANDS = LEAGUE | STUDIES | BENCHMARKS | {"tables": "fill the docs' tables from the results files"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", epilog="docs/results.md says how they run")
    _, name, arguments = choose(parser, "name", COMMANDS, None)
    package = "studies." if name in STUDIES else "benchmarks." if name in BENCHMARKS else ""
    module = "league.command" if name in LEAGUE else package + name
    try:
        importlib.import_module(f"experiments.{module}").main(arguments)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
