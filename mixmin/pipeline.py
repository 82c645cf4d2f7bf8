"""All stages, of which those that are done cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from mixmin.errors import Outdated
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.runs.account import Account
from mixmin.runs.inputs import SCORES
from mixmin.runs.run import ConfigLike, open_run
from mixmin.runs.upstream import changes_since_learning


def run(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Run the stages that are not done, and return the path of the release.

    Args:
        config: a `Config`, or the path of its file.
        rerun: run again, with new noise and a new charge, the stages whose inputs have changed. If the run
            was finished and nothing has changed, that is all of them.
    """
    with open_run(config) as opened:
        config, account = opened.config, Account(opened)
        finished = account.paid_for(FINETUNE)
        before = [account.charges(stage) for stage in (LEARN_WEIGHTS, FINETUNE)]
        stages: list[Callable[..., object]] = [pretrain, finetune]
        if config.mixture.method == "learned" and not _has_weights_from_scores(account):
            stages.insert(0, learn_weights)

        for stage in stages:
            try:
                stage(config)
            except Outdated:
                if not rerun:
                    raise
                stage(config, rerun=True)
        unchanged = before == [account.charges(stage) for stage in (LEARN_WEIGHTS, FINETUNE)]
        if rerun and finished and unchanged and finished == account.paid_for(FINETUNE):
            for stage in stages:
                stage(config, rerun=stage is not pretrain)
        return opened.folder.release


def _has_weights_from_scores(account: Account) -> bool:
    """The config does not name the user's file of scores, so learning again would replace it with proxies."""
    learned = account.paid_for(LEARN_WEIGHTS)
    return bool(learned and SCORES in learned.inputs and not changes_since_learning(account, learned))
