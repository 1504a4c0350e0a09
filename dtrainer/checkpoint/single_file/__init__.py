"""Formats 1 and 3: a checkpoint in one file. `torch_file.py` writes it, and `torch_reader.py` reads it."""
