"""`memfit train`."""
