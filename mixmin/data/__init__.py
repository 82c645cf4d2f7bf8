"""Files in, records with unit ids out."""
