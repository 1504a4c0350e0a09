"""Turns an error of jsonargparse into one line with a hint.

jsonargparse reports an error only as text. For `--trainer.max_steps many` it says:

    Parser key "trainer.max_steps":
      Does not validate against any of the Union subtypes
      Subtypes: [<class 'int'>, <class 'NoneType'>]
      Errors:
        - Expected a <class 'int'>
        - Expected a <class 'NoneType'>
      Given value type: <class 'str'>
      Given value: many

`explain` makes that "trainer.max_steps: Expected a whole number. Got: many. See --help."
Text that it does not recognize is passed on unchanged.
"""

from __future__ import annotations

import difflib
import inspect
import pkgutil
import re
from collections.abc import Iterable, Sequence

from dtrainer.redaction import redact_message

_MAX_LENGTH = 1000
_SKIPPED_LINES = ("Does not validate against", "Subtypes:", "Errors:", "Given value type:", "Expected a <class 'None")
_HEADING = re.compile(r"""(?:Parser key|Problem with given class_path) ["'](.*?)["']:""")
_CLASS_REPR = re.compile(r"<class '(?:[\w.]*\.)?(\w+)'>")
_LITERAL_REPR = re.compile(r"a typing\.Literal\[(.*?)\]")
_NO_CLASS = "Expected an instantiatable class, but dtrainer.cli.options."
_PLAIN_WORDS = {
    "a <class 'int'>": "a whole number",
    "a <class 'float'>": "a number",
    "a <class 'str'>": "text",
    "a <class 'bool'>": "true or false",
    "a <class 'collections.abc.Sequence'>": "a list",
    "a dot import path string:": "a class with its module, such as models.Net. Got:",
    " Given value:": ". Got:",
    "Got value:": "Got:",
}
_HINTS = {
    r"Option 'class_path' is not": "When you give class_path, put the class's arguments under init_args.",
    r"No module named": "Classes are imported from the working directory and the installed packages.",
    r"unrecognized arguments: [^-]": 'Put a value that has spaces in quotes, as in "500 steps".',
    r'trainer\.(\w+_every|max_time|timeout)":': 'Give an amount with its unit, such as "500 steps" or "30 min".',
    r"Expected a <class 'str'>": "In YAML, put it in quotes.",
    r"Expected a <class 'collections.abc.Sequence'>": "Write [a, b], or add one item with --NAME+=ITEM.",
}
"""The first pattern that occurs in jsonargparse's message chooses the hint."""


def explain(message: str, flags: Sequence[str]) -> str:
    """Return jsonargparse's `message` as one line with a hint. `flags` are the valid ones, such as "--model"."""
    text = redact_message(_one_line(message))
    if _NO_CLASS in text:
        section = text.partition(_NO_CLASS)[0]
        return f"{section}It has options, but no class. Name the class first, with --model or --data."
    return f"{text[:_MAX_LENGTH].rstrip('.')}. {_hint(message, flags) or 'See --help.'}"


def _one_line(message: str) -> str:
    kept: list[str] = []
    for line in message.splitlines():
        line = line.strip().removeprefix("- ")
        if not line or line.startswith(_SKIPPED_LINES):
            continue
        if line.startswith("Expected ") and kept and kept[-1].startswith("Expected "):
            kept[-1] += line.replace("Expected", " or", 1)  # Another member of a union.
        else:
            kept.append(line)
    text = _HEADING.sub(r"\1:", " ".join(kept))
    for theirs, ours in _PLAIN_WORDS.items():
        text = text.replace(theirs, ours)
    text = _LITERAL_REPR.sub(r"one of \1", text)
    return _CLASS_REPR.sub(r"\1", text)


def _hint(message: str, flags: Sequence[str]) -> str | None:
    for pattern, hint in _HINTS.items():
        if re.search(pattern, message):
            return hint

    # A misspelt flag, argument of a class, key under "trainer:" or key at the top of a config, in this order.
    keys = [flag.removeprefix("--") for flag in flags]
    if match := re.search(r"unrecognized arguments: (-[^\s=]*)", message):
        return _did_you_mean(match[1], flags)
    if match := re.search(r"class_path '([\w.]+)':\s*Option '(\w+)' is not accepted", message):
        return _did_you_mean(match[2], inspect.signature(pkgutil.resolve_name(match[1])).parameters)
    if match := re.search(r"Group '(\w+)' does not accept option '(\w+)", message):
        return _did_you_mean(f"{match[1]}.{match[2]}", keys)
    if match := re.search(r"Option '([\w.]+)' is not accepted", message):
        return _did_you_mean(match[1], keys)
    return None


def _did_you_mean(wrong: str, names: Iterable[str]) -> str | None:
    """Suggest the same name with its section, as --trainer.seed for --seed, or else the most similar name."""
    names = list(names)
    with_section = [name for name in names if name.endswith(f".{wrong.lstrip('-')}")]
    candidates = with_section or difflib.get_close_matches(wrong, names, n=1, cutoff=0.75)
    return f"Did you mean {candidates[0]}?" if candidates else None
