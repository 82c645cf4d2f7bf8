"""Tables: from a `path` of the config to rows of named cells, with a reader for each format."""
