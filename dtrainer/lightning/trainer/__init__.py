"""`dtrainer.lightning.Trainer`. It is a host of `dt.Trainer`, as `hosting.py` describes.

`api.py` has the class, and `call.py` runs one of its calls. `fit_hooks.py` has the order of events in training.
"""

from dtrainer.lightning.trainer.api import Trainer

__all__ = ["Trainer"]
