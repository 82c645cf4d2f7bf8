import argparse
from collections.abc import Sequence

from mixmin.commands.options import add_rerun, parse_with_config, require_data


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add_rerun(parser)
    config, options = parse_with_config(parser, argv)
    require_data(config)
    from mixmin.finetune import finetune

    finetune(config, rerun=options.rerun)
