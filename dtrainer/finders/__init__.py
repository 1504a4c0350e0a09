"""Finds a learning rate and a batch size, for both trainers, by training copies of the model for a few steps."""
