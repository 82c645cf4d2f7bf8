"""A run: its folder, its account in the ledger, and what it releases."""
