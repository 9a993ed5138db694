"""Files, folders and hub data sets, read as records. Start at `sources.open_source`. Nothing here imports torch."""
