import argparse
from collections.abc import Sequence

from mixmin.commands.options import parse_with_config, require_data


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    config, _ = parse_with_config(parser, argv)
    require_data(config)
    from mixmin.commands.preflight import preflight

    preflight(config)
