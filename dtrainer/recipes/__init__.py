"""Models and data that are ready to train from the command line, and meant to be copied."""
