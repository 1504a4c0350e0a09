"""Logged values, reduced by name over batches and ranks."""
