"""The parts that `causal_lm`, `pretraining` and `transformers_model` share. Import from those three, and not here."""

import importlib.util

from dtrainer.errors import UsageError

IGNORE_INDEX = -100
"""The label that Hugging Face models leave out of their loss."""


def require(package: str) -> None:
    """Raise an error with the install command if a package of the hf extra is missing."""
    if importlib.util.find_spec(package) is None:
        raise UsageError(
            f"This recipe needs {package}. Install dtrainer's hf extra: in its source folder, run pip install '.[hf]'."
        )


require("transformers")
