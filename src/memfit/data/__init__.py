"""From a file, a folder or a data set on the hub to batches. Start at `preparing.prepare`."""
