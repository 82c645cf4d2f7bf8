import argparse
from collections.abc import Sequence

from mixmin.commands.options import add_rerun, parse_with_config, require_data


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add_rerun(
        parser, "run again, for a new charge, the stages whose inputs have changed; if none has, all of them"
    )
    config, options = parse_with_config(parser, argv)
    require_data(config)
    from mixmin.pipeline import run

    run(config, rerun=options.rerun)
