"""`memfit explain`."""
