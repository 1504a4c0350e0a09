"""The optimizers and schedulers of a run."""
