"""Run a benchmark or study by name."""

import argparse
import importlib

from mixmin.commands.terminal import choose
from mixmin.errors import InputError

STUDIES = {
    "ablation": "what each heuristic of finetuning and of the learner gains, on rows of the league",
    "audits": "the audits of both weight learners, and which planted bugs the audits catch",
    "body": "when moving the body pays on SST-2, beside Opacus with a tuned step size",
    "budgets": "accuracy and calibration from ε = 0.1 to ∞ with no public set, by backbone and method",
    "e2e": "the BLEU of GPT-2's answers, with and without privacy",
    "enron": "every way of choosing a mixture, on Enron's mail with a guarantee for each sender",
    "learner": "how close the private weights come to the optimum, on Fashion-MNIST, X-rays and mail",
    "records": "published records beside mixmin, each on its own protocol",
    "sites": "whether the weights find out public sites with turned labels or other units",
}
BENCHMARKS = {
    "hosts": "one run on two hosts, of which one is killed or cut off",
    "interfaces": "the time of each public interface at two sizes, beside a peer or a baseline",
    "loop": "the time and accuracy of a whole loop with DPSGD, beside Opacus's",
    "quotes": "how much quoted mail is left in replies, and how much of their own text is lost",
    "scale": "time and peak memory of a whole run, on ten times the images and the emails",
    "speed": "the time and memory of a private step, beside a plain one and Opacus's",
    "table_scale": "time and peak memory of a whole run on 898,610 rows of a table, and on a tenth",
}
LEAGUE = {"league": "mixmin beside public data alone, tuned Opacus and no privacy, on every task"}
COMMANDS = LEAGUE | STUDIES | BENCHMARKS | {"tables": "fill the docs' tables from the results files"}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m experiments", epilog="experiments/README.md says how they run"
    )
    _, name, arguments = choose(parser, "name", COMMANDS, None)
    package = "studies." if name in STUDIES else "benchmarks." if name in BENCHMARKS else ""
    module = "league.command" if name in LEAGUE else package + name
    try:
        importlib.import_module(f"experiments.{module}").main(arguments)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
