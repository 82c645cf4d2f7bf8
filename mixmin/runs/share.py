"""`split.weights: auto`. It is resolved once, and the weights' charge keeps it."""

from __future__ import annotations

from mixmin.config.schema import Config
from mixmin.data.apart import require_public_apart
from mixmin.mixture.priors import starting_weights
from mixmin.mixture.share import by_progress, by_simulation, choose_share
from mixmin.privacy.accounting import budget_mu
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs.account import Account
from mixmin.runs.fingerprint import SHARE, settings, settings_in
from mixmin.runs.folder import WEIGHTS, RunFolder
from mixmin.runs.weights_file import learned_digest
from mixmin.tasks import Task

_FEW, _FOR_FEW_MODELS, _FOR_MANY_OUTPUTS = 50, 0.05, 0.2


def forecast_share(config: Config, task: Task) -> float:
    """All ranks call this. Guarantee: it follows from the config and the public data alone."""
    require_public_apart(config)
    if config.has_models and not (config.public and config.pretrain.steps):
        # It takes little to tell a model that knows something from one that does not.
        return _FOR_FEW_MODELS if len(task.sources.names) <= _FEW else _FOR_MANY_OUTPUTS
    prior = starting_weights(config.mixture, task.sources)
    forecast = by_simulation(prior, task.reference) if task.reference else by_progress(prior, task.likelihood)
    mu = budget_mu(config.privacy.epsilon, config.privacy.delta)
    training = 1 - config.split.validation - config.test_share
    composition, num_units = config.privacy.composition, config.private.num_units
    return task.ranks.from_leader(lambda: choose_share(forecast, composition, mu, training, num_units))


def charged_share(config: Config, account: Account) -> float | None:
    """Another version or machine may forecast otherwise, and must not move what has been paid for."""
    now, released = settings(config, LEARN_WEIGHTS), learned_digest(RunFolder.of(config).release / WEIGHTS)
    for charge in reversed(account.charges(LEARN_WEIGHTS)):
        is_ours = charge.run == account.run_id or (released is not None and charge.output == released)
        if is_ours and settings_in(charge.fingerprint) == now:
            return float(charge.fingerprint[SHARE])
    return None
