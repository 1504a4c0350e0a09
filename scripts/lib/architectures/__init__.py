"""The code of `scripts/architectures`."""
