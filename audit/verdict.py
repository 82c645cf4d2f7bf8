"""From findings to the figures of an audit, as they are stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from audit.claim import Claim
from audit.evidence import Finding, corrected

PASS, VIOLATION = "pass", "violation"

_FALSE_POSITIVE_RATES = np.concatenate([np.geomspace(1e-3, 0.1, 20, endpoint=False), np.linspace(0.1, 1, 31)])


def judge(findings: list[Finding], claim: Claim, confidence: float) -> dict[str, Any]:
    """Guarantee: a true claim gets the verdict of a violation with a probability of at most 1 - `confidence`.

    Each row's bound has that confidence by itself. The rows' tests share the risk.
    """
    rows = [_row(finding, claim, confidence, corrected(confidence, len(findings))) for finding in findings]
    return {
        "claimed_epsilon": claim.epsilon,
        "accounted_epsilon": claim.accounted_epsilon(claim.delta),
        "delta": claim.delta,
        "confidence": confidence,
        "verdict": VIOLATION if any(row["verdict"] == VIOLATION for row in rows) else PASS,
        "gaussian_dp_is_a_bound": claim.is_gaussian,
        "rows": rows,
        "false_positive_rates": _FALSE_POSITIVE_RATES.round(5).tolist(),
        "allowed_roc": (1 - claim.curve(_FALSE_POSITIVE_RATES)).round(5).tolist(),
    }


def _row(finding: Finding, claim: Claim, confidence: float, test_confidence: float) -> dict[str, Any]:
    evidence = finding.evidence
    return {
        "canary": finding.canary,
        "view": finding.view,
        "trials": evidence.scores.size,
        "bound": evidence.bound(claim.delta, confidence),
        "gaussian_dp": evidence.gaussian_bound(claim.delta, confidence),
        "without_noise": finding.control.bound(claim.delta, confidence),
        "ceiling": evidence.perfect().bound(claim.delta, confidence),
        "verdict": VIOLATION if evidence.refutes(claim, test_confidence) else PASS,
        "control_is_caught": finding.control.refutes(claim, test_confidence),
        "point": evidence.point(test_confidence),
        "roc": evidence.true_positive_rates(_FALSE_POSITIVE_RATES).round(5).tolist(),
    }
