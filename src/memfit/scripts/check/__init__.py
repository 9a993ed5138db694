"""`memfit.check`: a copy of a live trainer, without its weights, trains on the simulated card in another process."""
