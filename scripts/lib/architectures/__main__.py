"""Trains a tiny model of every causal language model class in transformers: in whole, with LoRA, and packed.

The cross-entropy must be the model's own on each conversation alone, and the auxiliary terms the model's own on the
masked batch. The saved model must score what the run logged. A refusal with a message is no failure.
"""

import argparse
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import transformers

from architectures import tiny
from architectures.checks import MODES, Family

_RIGHT = "right"
_FAILED = "FAILED"


def examine(name: str, folder: Path, is_verbose: bool) -> dict[str, str]:
    """Return what happened in each mode."""
    try:
        family = Family(name, folder)
    except Exception as error:
        return dict.fromkeys(MODES, f"no tiny model: {_describe(error, is_verbose)}")
    outcomes = {}
    for mode in MODES:
        try:
            refusal = family.check(mode)
            outcomes[mode] = f"refused: {refusal.split('. ')[0]}" if refusal else _RIGHT
        except Exception as error:
            outcomes[mode] = f"{_FAILED}: {_describe(error, is_verbose)}"
    return outcomes


def _describe(error: Exception, is_verbose: bool) -> str:
    if is_verbose:
        traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split()):.160}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/architectures", description=__doc__)
    parser.add_argument("families", nargs="*", help="Model types, such as llama. By default all.")
    parser.add_argument("--verbose", action="store_true", help="Print the traceback of each failure.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.families if name not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers has no model type {unknown[0]!r}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    names_by_outcome = defaultdict(list)
    for name in arguments.families or tiny.families():
        with tempfile.TemporaryDirectory() as folder:
            outcomes = examine(name, Path(folder), arguments.verbose)
        print(f"{name}: " + ", ".join(f"{mode} {text.split(':')[0]}" for mode, text in outcomes.items()), flush=True)
        for outcome in set(outcomes.values()):
            modes = ", ".join(mode for mode in MODES if outcomes[mode] == outcome)
            names_by_outcome[outcome, modes].append(name)

    print(f"\ntransformers {transformers.__version__}")
    for (outcome, modes), names in sorted(names_by_outcome.items()):
        print(f"\n{modes}: {outcome} ({len(names)})\n  {' '.join(names)}")
    return int(any(outcome.startswith(_FAILED) for outcome, _ in names_by_outcome))


if __name__ == "__main__":
    sys.exit(main())
