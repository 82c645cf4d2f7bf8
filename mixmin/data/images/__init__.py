"""Images: from rows to the files that they name, and from those to pixels."""
