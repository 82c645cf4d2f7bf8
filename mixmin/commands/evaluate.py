import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixmin.commands.options import add_rerun, parse_with_overrides
from mixmin.commands.terminal import print_table
from mixmin.config import load_config
from mixmin.runs.folder import METRICS, RunFolder


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add_evaluation_flags(parser)
    parser.add_argument(
        "--release",
        action="store_true",
        help="also publish noisy metrics and thresholds, charged to the test units",
    )
    add_rerun(parser, "release the metrics again, with new noise and a new charge")
    options, overrides = parse_with_overrides(parser, argv, required=True)
    releasing = {"evaluation.release": True} if options.release else {}
    config = load_config(options.config, overrides | evaluation_overrides(options) | releasing)
    from mixmin.evaluate import evaluate
    from mixmin.migration import read_metrics

    evaluation, folder = evaluate(config, rerun=options.rerun), RunFolder.of(config)
    if os.environ.get("RANK", "0") == "0":
        _print(evaluation)
        print(f"\nThese numbers are outside the guarantee: do not publish them. All are in {folder.private}.")
        if not evaluation["private"]:
            print("The model is NOT PRIVATE.")
        if config.evaluation.release:
            print(f"\nWith noise, as in {folder.release / METRICS}")
            _print_metrics(released := read_metrics(folder.release / METRICS))
            _print_promises(released, config.evaluation.sensitivity)


def add_evaluation_flags(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--subgroups", metavar="COLUMN", help="compare the groups of these columns", **several
    )
    parser.add_argument(
        "--external", metavar="FILE", help="other test sets, laid out like the private data", **several
    )
    parser.add_argument("--resamples", type=int, metavar="N", help="bootstrap resamples")


def evaluation_overrides(options: argparse.Namespace) -> dict[str, Any]:
    stems = [Path(path).name.partition(".")[0] for path in options.external]
    flags = {
        "evaluation.subgroups": [name for listed in options.subgroups for name in listed.split(",")] or None,
        "evaluation.external": {
            stem if stem and stems.count(stem) == 1 else path: {"path": path}
            for stem, path in zip(stems, options.external, strict=True)
        }
        or None,
        "evaluation.resamples": options.resamples,
    }
    return {key: value for key, value in flags.items() if value is not None}


def _print(evaluation: dict[str, Any]) -> None:
    from mixmin.evaluation.wording import title_of, what_it_bought, with_range

    headline = title_of(evaluation["headline"], evaluation)
    if last := evaluation.get("last_release"):
        before, change = with_range(last["metrics"][evaluation["headline"]]), with_range(last["change"])
        print(f"The last release has {headline} {before} here. The update changes that by {change}.\n")
    elif evaluation["before_finetuning"]:
        print(what_it_bought(evaluation), end="\n\n")
    print(f"Test set: {evaluation['num_records']:,} records of {evaluation['num_units']:,} units")
    _print_metrics(evaluation)
    _print_thresholds(evaluation.get("classes", {}))
    for column, comparison in evaluation["subgroups"].items():
        rows = [
            (name, group["num_units"], with_range(group), "too small to say" if group["too_small"] else "")
            for name, group in comparison["groups"].items()
        ]
        print()
        print_table((column, "Units", headline, ""), rows)
        if comparison["gap"]:
            print(f"  Gap {with_range(comparison['gap'])}; the worst group is {comparison['worst']!r}")
    if evaluation["external"]:
        rows = [
            (name, own["num_units"], with_range(own["metrics"][evaluation["headline"]]), "")
            for name, own in evaluation["external"].items()
        ]
        print()
        print_table(("Other test set", "Units", headline, ""), rows)
    if evaluation["geometry"] and evaluation["geometry"]["suggestion"]:
        print(f"\n{evaluation['geometry']['suggestion']}")


def _print_promises(released: dict[str, Any], aim: float) -> None:
    for name, own in released.get("classes", {}).items():
        if point := own["thresholds"].get("sensitive"):
            print(f"{name}: the threshold {point['threshold']:.3g} has a sensitivity of at least {aim:g}.")
        else:
            print(
                f"{name}: the test cases are too few to vouch for a threshold with a sensitivity of {aim:g}."
            )
    if interval := released.get("prediction_interval"):
        print(
            f"At least {interval['coverage']:.0%} of labels lie within {interval['margin']:.4g} of the "
            "prediction."
        )
    elif "prediction_interval" in released:
        print("The test units are too few to vouch for a prediction interval.")


def _print_thresholds(classes: dict[str, Any]) -> None:
    from mixmin.evaluation.wording import METRIC_NAMES, plain

    keys = ("sensitivity", "specificity", "ppv", "npv")
    rows = [
        (name, f"{entry['threshold']:.3g}", *(plain(entry["metrics"][key]["value"]) for key in keys))
        for name, entry in classes.items()
        if entry["threshold"] is not None
    ]
    if rows:
        print()
        print_table(("Class", "Threshold", *(METRIC_NAMES[key].short for key in keys)), rows)


def _print_metrics(content: dict[str, Any]) -> None:
    from mixmin.evaluation.wording import title_of, with_range

    rows = [(title_of(name, content), with_range(found)) for name, found in content["metrics"].items()]
    rows += [
        (f"AUROC, {name}", with_range(own["metrics"]["auroc"]))
        for name, own in content.get("classes", {}).items()
        if len(content["classes"]) > 1
    ]
    rows += [
        (f"{title_of(name, content)} at {time}", with_range(found))
        for time, own in content.get("horizons", {}).items()
        for name, found in own["metrics"].items()
    ]
    print_table(("Metric", "Value (95% interval)"), rows)
