"""One call of the trainer, from start to end: it builds the objects that the loops in `train/` need, and runs them.

`call.py` has what all calls share. `fit.py`, `evaluate.py` and `estimate.py` each take such a `Call`. `training.py`
builds a run's objects, and a record (`record.py`) says where the run is kept. The objects in `train/` never get a
`Call`, but only what they use.
"""
