"""A run's folder, its stages and its release. No other package charges the ledger or publishes."""
