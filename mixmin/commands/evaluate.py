import argparse
from collections.abc import Sequence

from mixmin.commands.options import parse_with_config
from mixmin.commands.terminal import print_table


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    config, _ = parse_with_config(parser, argv)
    from mixmin.evaluate import evaluate

    print_table(("Metric", "Value"), evaluate(config)["metrics"].items())
