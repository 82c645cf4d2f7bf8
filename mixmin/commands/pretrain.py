import argparse
from collections.abc import Sequence

from mixmin.commands.options import add_rerun, parse_with_config, require_data
from mixmin.progress import log


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add_rerun(parser, "train again, even though a model that was paid for is built on the present backbone")
    config, options = parse_with_config(parser, argv)
    require_data(config, private=False)
    from mixmin.pretrain import pretrain

    backbone = pretrain(config, rerun=options.rerun)
    log.info(
        "The backbone is in %s%s",
        backbone,
        ". This run is NOT PRIVATE." if config.not_private_because else "",
    )
