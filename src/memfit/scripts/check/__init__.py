"""`memfit.check`: a copy of a live trainer, without its weights, trains on the simulated GPU in another process."""
