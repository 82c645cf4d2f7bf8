import argparse
import math
import os
from collections.abc import Sequence

from mixmin.commands.options import parse_with_overrides
from mixmin.commands.terminal import print_table
from mixmin.config import load_config
from mixmin.config.values import non_negative_or_infinite
from mixmin.errors import InputError


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "--epsilon",
        nargs="+",
        default=[0, 1, 3, math.inf],
        metavar="E",
        help="the budgets to try; 0 is public data alone, and inf is no privacy (default: 0 1 3 inf)",
    )
    options, overrides = parse_with_overrides(parser, argv, required=True)
    try:
        epsilons = [non_negative_or_infinite(one) for one in options.epsilon]
    except ValueError as error:
        raise InputError(f"--epsilon: each {error}") from None
    config = load_config(options.config, overrides | {"privacy.epsilon": max(epsilons)})
    from mixmin.compare import compare
    from mixmin.evaluation.wording import METRIC_NAMES, as_range, plain, with_range
    from mixmin.page.comparison import pair
    from mixmin.page.runs import read_runs
    from mixmin.report import report

    folders = compare(config, epsilons)
    page = report(list(folders.values()), out=config.output / "private" / "compare" / "report.html")
    if os.environ.get("RANK", "0") != "0":
        return
    runs = read_runs(list(folders.values()))
    changes = [pair(run, runs[0]).overall for run in runs[1:]]
    against = ["", *(f"{plain(one['value'], signed=True)} ({as_range(one, signed=True)})" for one in changes)]
    print_table(
        (
            "ε",
            f"{METRIC_NAMES[runs[0].evaluation['headline']].overall} (95% interval)",
            f"Against ε = {min(folders):g}",
        ),
        [
            (f"{epsilon:g}", with_range(run.headline), change)
            for epsilon, run, change in zip(folders, runs, against, strict=True)
        ],
    )
    print(
        f"\nThe chart: {page}\nThese runs are NOT PRIVATE, and the ledger's total leaves them out. Publish "
        "nothing of them. A choice that you make from them is outside the guarantee, and later statements "
        "say so."
    )
