"""All that a run takes over from earlier ones, in its starting model and in its public sets."""

from __future__ import annotations

from dataclasses import dataclass

from mixmin.config.in_memory import InMemory, module_in
from mixmin.config.names import names_code
from mixmin.config.schema import Config
from mixmin.errors import InputError, PrivacyRefusal, explained, under
from mixmin.models.stored import StoredModel
from mixmin.privacy.ledger import Ledger
from mixmin.runs.folder import RunFolder, ledger_path, open_ledger
from mixmin.runs.generated import lineage_of_public
from mixmin.runs.in_memory import digests_in, digests_of, known_lineage, lineage_of
from mixmin.runs.lineage import Lineage, is_private, stored_lineage
from mixmin.tasks import Task


@dataclass(frozen=True)
class InitialModel:
    """What a run's starting model is, and what it and the public sets owe to private data."""

    lineage: Lineage
    has_weights: bool
    """Whether mixmin loads stored weights."""
    commit: str | None
    """Of a model on the Hub."""
    may_owe_more: bool
    """Whether the data set's own ledger, which may know the model's tensors, is not the one at hand."""

    def agrees_with(self, learned: Lineage) -> bool:
        """Whether weights with this lineage, which begins with their own run, were learned from it."""
        ours = {*learned[:1], *self.lineage}
        return ours <= set(learned) if self.may_owe_more else ours == set(learned)


def read_initial_model(config: Config, task: Task) -> InitialModel:
    """Guarantee: a private run's lineage holds no training without privacy. Data sets are known only by
    name, so that on "other" data may have been on this."""
    spec, ledger = config.model, open_ledger(ledger_path(config))
    written = (*lineage_of_public(config), *_of_sources(config, task, ledger))
    stored = None if isinstance(spec.name, InMemory) else task.stored
    is_code = stored is None and names_code(spec.name)
    lineage: Lineage = ()
    if isinstance(spec.name, InMemory) or is_code:
        model = module_in(spec.name.value) if isinstance(spec.name, InMemory) else task.initial_model()
        lineage = lineage_of(model, digests_of(model), ledger)
    elif stored and spec.pretrained:
        lineage = _of_stored(stored, task, ledger)
    if config.not_private_because is None and not is_private(lineage):
        raise PrivacyRefusal(
            f"model.name: {spec.name}, or a model that it started from, was trained without privacy, so no "
            "model that starts from it can be released"
        )
    if stored and stored.folder.resolve().is_relative_to(RunFolder.of(config).release.resolve()):
        raise InputError(
            f"model.name: this run would replace its own start, {spec.name}; give it another output"
        )
    return InitialModel(
        lineage=tuple(dict.fromkeys((*lineage, *written))),
        has_weights=bool(spec.pretrained) and (isinstance(spec.name, InMemory) or not is_code),
        commit=stored.commit if stored else None,
        may_owe_more=bool(spec.pretrained or is_code or config.public_models)
        and not ledger.charges(config.private.name),
    )


def _of_sources(config: Config, task: Task, ledger: Ledger) -> Lineage:
    found: Lineage = ()
    for name, stored in task.stored_sources.items():
        with under(f"public.{name}.model"):
            lineage = source_lineage(stored, ledger)
        if config.not_private_because is None and not is_private(lineage):
            raise PrivacyRefusal(
                f"public.{name}.model: it, or a model that it started from, was trained without privacy, so "
                "nothing that learns from it can be released"
            )
        if stored.folder.resolve().is_relative_to(RunFolder.of(config).release.resolve()):
            raise InputError(f"public.{name}.model: this run would replace it; give the run another output")
        found += lineage
    return found


def source_lineage(stored: StoredModel, ledger: Ledger) -> Lineage:
    """By its own files, and by what the ledger knows of its tensors."""
    with stored.reading("*.safetensors"), explained(f"model.name: {stored.folder} is damaged"):
        return *stored_lineage(stored), *known_lineage(ledger, digests_in(stored.folder))


def _of_stored(stored: StoredModel, task: Task, ledger: Ledger) -> Lineage:
    with stored.reading():
        lineage = stored_lineage(stored)
    if not ledger.data_sets():
        return lineage
    # Building the model fetches its weights, in any format. Its files have them before they were cast.
    loaded = digests_of(task.initial_model()).values()
    return *lineage, *known_lineage(ledger, [*loaded, *digests_in(stored.folder)])
