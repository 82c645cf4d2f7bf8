"""What only a table's task does: it fits its encoding and an additive model on public rows, without steps."""

from __future__ import annotations

import numpy as np
import torch

from mixmin.data.sources import Weights
from mixmin.evaluation.measure import Entries
from mixmin.models.table_models import TableModel
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Loss
from mixmin.privacy.keys import tag_units
from mixmin.tasks.modalities.table.curves import column_curves
from mixmin.tasks.modalities.table.knots import place
from mixmin.tasks.modalities.table.modality import TableModality
from mixmin.tasks.modalities.table.open_columns import learn_columns, recoded
from mixmin.tasks.modalities.table.public_fit import Rows, best_pooled, fit_public
from mixmin.tasks.supervised.interfaces import Description
from mixmin.tasks.supervised.mixture import MixtureTargets, by_domain
from mixmin.tasks.supervised.sources import Labelled
from mixmin.tasks.supervised.task import SupervisedTask
from mixmin.training.jobs import Pretraining
from mixmin.training.plain import seeded

_MOST_PUBLIC_ROWS, _HELD_OUT_SHARE = 100_000, 0.15
# Of the mixture's weights, from all of its sites alike to the mixture itself.
_POWERS = (0.0, 0.5, 1.0)


class TableTask(SupervisedTask[TableModel]):
    modality: TableModality

    def pretraining(self, model: TableModel, weights: Weights) -> Pretraining | None:
        jobs = self._jobs(model, weights)
        self._fit(model, jobs.mixture, self.objective.pretraining_loss(jobs.mixture))
        return None if model.name == "additive" else jobs.pretraining()

    @property
    def num_open_columns(self) -> int:
        return sum(known.is_open for known in self.modality.known)

    def learn_encoding(self, model: TableModel, records: Labelled, budget: Budget) -> None:
        if self.num_open_columns:
            with seeded(self.config.seed):
                learn_columns(
                    model, self.modality.known, records, budget, may_change=self.modality.may_change
                )

    def as_read_by(self, model: TableModel, records: Labelled) -> Labelled:
        return recoded(model, self.modality.known, records)

    def curves(self, before: TableModel, after: TableModel) -> list[Entries]:
        return column_curves(before, after)

    def _is_stale(self, described: Description) -> str | None:
        columns, known = described["columns"], self.modality.known
        is_same = len(columns) == len(known) and all(
            one["name"] == own.column["name"] if own.is_open else one == own.column
            for one, own in zip(columns, known, strict=True)
        )
        return super()._is_stale(described) if is_same else "columns"

    def _fit(self, model: TableModel, mixture: MixtureTargets, loss: Loss) -> None:
        device, table = model.table.start.bias.device, model.cpu().table
        rows, held_out, weightings = self._sample(model, mixture, loss)
        for at, known in enumerate(self.modality.known):
            if not known.is_open:
                values = rows.cells[:, at].numpy()
                declared = self.config.private.columns.get(known.column["name"])
                if declared and declared.range:
                    values = np.where(np.isfinite(values), values.clip(*declared.range), values)
                place(model, at, values, rows.weights.double().numpy())
        trees = bool(self.config.model.args.get("trees", True))
        rows = best_pooled(table.start, rows, held_out, weightings)
        fit_public(table.start, rows, held_out, trees=trees, seed=self.config.seed)
        if model.name == "additive":
            table.network.get_parameter("weight").data[:, -model.num_outputs :] = torch.eye(model.num_outputs)
        model.to(device)

    def _sample(
        self, model: TableModel, mixture: MixtureTargets, loss: Loss
    ) -> tuple[Rows, torch.Tensor, list[torch.Tensor]]:
        """The mixture's rows, which of them are held out, and their weights under each of `_POWERS`.

        No row comes twice. A small domain's rows weigh more, and the weights sum to the effective size.
        """
        domains, shares = mixture.public.domains, mixture.shares
        generator = np.random.default_rng(self.config.seed)
        drawn = np.maximum(shares, (shares > 0) / np.count_nonzero(shares))
        sizes = np.minimum(np.ceil(_MOST_PUBLIC_ROWS * drawn).astype(np.int64), list(map(len, domains)))
        owners = np.repeat(np.arange(len(domains)), sizes)
        indices = np.concatenate(
            [generator.permutation(len(domain))[:n] for domain, n in zip(domains, sizes, strict=True)]
        )
        powers = _POWERS if np.ptp(shares[owners]) else _POWERS[-1:]
        raw = (torch.from_numpy(shares[owners] ** power / sizes[owners]) for power in powers)
        weightings = [(weights * weights.sum() / weights.square().sum()).float() for weights in raw]
        cells = by_domain(
            owners, indices, lambda domain, rows: domains[domain].store[domains[domain].rows[rows]]
        )
        ids = by_domain(owners, indices, lambda domain, rows: domains[domain].split_ids[rows])
        batch = {"inputs": torch.from_numpy(cells), **mixture(owners, indices)}
        held_out = torch.from_numpy(tag_units(ids)[:, 0] < 256 * _HELD_OUT_SHARE)
        return Rows(batch, weightings[-1], loss, model.table.encoding), held_out, weightings
