"""The code of `scripts/lightning-packages`."""
