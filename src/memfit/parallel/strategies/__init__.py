"""One file for each value of `--parallel`. Each sets `STRATEGY`, and imports torch only inside its functions."""
