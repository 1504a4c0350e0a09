"""Code that runs at fixed points of a run."""
