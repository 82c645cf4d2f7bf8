"""Files in, records with unit ids out. What one unit holds never changes how another is read.

`tables` turns a path into rows, and `images` and `documents` (with `mail`) turn rows into `records.Records`.
"""
