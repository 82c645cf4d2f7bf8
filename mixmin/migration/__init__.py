"""From format 1, which versions 0.1 and 0.2 wrote, to format 2. No other code knows of format 1.

The `ledger` and a run's `folder` are rewritten once, after a backup. A release is never rewritten, since its
files may be published already and the ledger knows them by their digests, so `release` converts what is read.
"""

from mixmin.migration.folder import candidate_folder, migrate_folder, read_stored_config
from mixmin.migration.ledger import migrate_ledger
from mixmin.migration.release import config_in_weights, read_description, read_metrics, read_pretraining

__all__ = [
    "candidate_folder",
    "config_in_weights",
    "migrate_folder",
    "migrate_ledger",
    "read_description",
    "read_metrics",
    "read_pretraining",
    "read_stored_config",
]
