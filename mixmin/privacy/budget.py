"""What a private computation is handed once it has been charged."""

from __future__ import annotations

from dataclasses import dataclass

from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism, noisy_count
from mixmin.privacy.plan import COUNT, Query


@dataclass(frozen=True)
class Budget:
    """Mechanisms that may each run once, and the secret from which each gets its own key."""

    queries: tuple[Query, ...]
    """As the ledger has them, so that a resumed stage runs exactly what was charged."""
    secret: SecretKey
    num_units: int | None
    """The declared size of the whole data set."""

    def mechanism(self, name: str) -> GaussianMechanism:
        return self._query(name).mechanism

    def key(self, name: str) -> SecretKey:
        return self.secret.derive(name)

    def expected_units(self, name: str, exact: int) -> float:
        """A public size of the partition that `name` reads: declared, or else a noisy count."""
        if self.num_units is not None:
            return self.num_units * self._query(name).interval.share
        return noisy_count(exact, self.mechanism(COUNT[name]), self.key(COUNT[name]))

    def _query(self, name: str) -> Query:
        return next(query for query in self.queries if query.name == name)
