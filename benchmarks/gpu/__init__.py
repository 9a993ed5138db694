"""The check of memfit on a real GPU."""
