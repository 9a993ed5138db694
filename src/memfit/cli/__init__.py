"""The `memfit` command: one small file for each subcommand, listed in `main.py`."""
