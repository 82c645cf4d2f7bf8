import argparse
from collections.abc import Sequence

from mixmin.commands.options import parse_with_config


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    config, _ = parse_with_config(parser, argv)
    from mixmin.commands.preflight import preflight

    preflight(config)
