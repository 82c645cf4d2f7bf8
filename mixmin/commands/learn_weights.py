import argparse
from collections.abc import Sequence
from pathlib import Path

from mixmin.commands.options import add_rerun, parse_with_config, require_data
from mixmin.commands.terminal import print_weights


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add_rerun(parser)
    parser.add_argument(
        "--scores",
        type=Path,
        metavar="FILE",
        help="your own log-likelihoods: a table with the unit's column and one for each source",
    )
    config, options = parse_with_config(parser, argv)
    if options.scores is None:
        require_data(config, private=config.mixture.method == "learned")
    from mixmin.learn_weights import learn_weights

    print_weights(learn_weights(config, scores=options.scores, rerun=options.rerun))
    if config.not_private_because:
        print(f"NOT PRIVATE: {config.not_private_because}.")
