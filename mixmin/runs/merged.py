"""The statement and the card of a merge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import mixmin
from mixmin.privacy.statement import NOT_COVERED, Inherited, round_up
from mixmin.runs.card import as_text

_TAKEN_ON_TRUST = (
    "Whether each site's own statement is true. A merge checks the files' form, and nothing more."
)


def merged_statement(sites: Sequence[Inherited]) -> dict[str, Any]:
    """`epsilon` and `delta` are for a person in one site's data, whichever that is."""
    epsilons, deltas = sorted(site.epsilon or 0 for site in sites), sorted(site.delta for site in sites)

    def at(count: int) -> dict[str, float]:
        return {"epsilon": sum(epsilons[-count:]), "delta": sum(deltas[-count:])}

    return {
        "format": 1,
        "private": True,
        "merged": True,
        **at(1),
        "at_two_sites": at(2),
        "at_all_sites": at(len(sites)),
        "mechanisms": [],
        "starts_from": [asdict(site) for site in sites],
        "not_covered": [_TAKEN_ON_TRUST, *NOT_COVERED],
    }


def merged_card(statement: dict[str, Any], shares: Sequence[float]) -> str:
    def words(own: dict[str, Any]) -> str:
        return f"ε = {round_up(own['epsilon']):g} and δ = {round_up(own['delta']):g}"

    sites = (
        f"| {number} | {as_text(site['unit'])} | {site['epsilon']:g} | {site['delta']:g} |"
        for number, site in enumerate(statement["starts_from"], start=1)
    )
    paragraphs = [
        "---\ntags: [mixmin, differential-privacy]\n---",
        "# A merged model",
        f"Its logits are the mean of {len(shares)} releases', with the weights "
        f"{', '.join(f'{share:.2f}' for share in shares)}. No private data was read to merge them. Made with "
        f"mixmin {mixmin.__version__}.",
        "## Use",
        "```sh\nmixmin predict --model . new-records\n```",
        "## Privacy",
        "Each site's guarantee holds for everything in this folder. A site that several releases descend "
        "from is listed once.",
        "\n".join(["| Site | For each | ε | δ |", "| --- | --- | --- | --- |", *sites]),
        f"A person in one site's data has at most {words(statement)}. For a person at several, these add up: "
        f"to at most {words(statement['at_two_sites'])} at two"
        + f", and {words(statement['at_all_sites'])} at all" * (len(statement["starts_from"]) > 2)
        + ".",
        "The guarantee does not cover:",
        "\n".join(f"- {limit}" for limit in statement["not_covered"]),
    ]
    return "\n\n".join(paragraphs) + "\n"
