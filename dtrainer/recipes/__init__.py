"""Models and data modules that are ready to train, from the command line or from a script.

The recipes use only dtrainer's public API, so you can copy one and change it. Those that are built on Hugging Face's
libraries share the folder `hf`.
"""
