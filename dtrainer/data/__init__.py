"""One order of batches, dealt out to the ranks."""
