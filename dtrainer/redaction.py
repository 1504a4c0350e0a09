"""Keeps secrets out of everything that dtrainer records or prints.

`redact` replaces each secret with `<redacted>`:

    {"model.api_key": "X", "pad_token": "[PAD]"}  ->  {"model.api_key": "<redacted>", "pad_token": "[PAD]"}
    "postgresql://me:X@host/db"                   ->  "postgresql://me:<redacted>@host/db"
    ["train.py", "--hf-token", "X"]               ->  ["train.py", "--hf-token", "<redacted>"]

Some secrets do not show what they are, such as an ignored argument, or a key that a library quotes in its error. Those
are known by their value, which `remember` keeps for as long as the process lives.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"

# These five are matched against a name in snake case.
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)s?(_|$)"
    r"|(^|_)(credentials?|authorization"
    r"|(api|access|account|app|auth|bearer|bot|encryption|license|private|refresh|secret|signing|ssh|subscription"
    r"|anthropic|aws|azure|comet|gemini|github|gitlab|groq|hf|hub|huggingface|mistral|neptune|openai|openrouter"
    r"|slack|wandb)_?(key|token)s?)(_|$)"
    r"|(^|_)(auth|cookies?|jwt|pwd|secrets?|(db|database|ftp|smtp|user)_?pass)$"
)
_AMBIGUOUS_NAME = re.compile(r"(^|_)(secrets?_|((?<!cache_)keys?|tokens?|pass|pat|bearer)$)")
"""`pool_token`, `image_key` and `secret_loss` are secrets only if the value looks like a credential."""
_MODEL_TOKEN_NAME = re.compile(
    r"(^|_)(bos|eos|eot|eod|eow|sos|pad|padding|unk|unknown|oov|sep|separator|delimiter|cls|class|mask|blank|null"
    r"|special|sentinel|start|begin|end|stop|prefix|middle|suffix|first|last|next|text|word|char|image|img|video"
    r"|vision|audio|patch|register|pool|pooling|unique|placeholder|initializer|init|instance|concept|trigger|lang"
    r"|language|task|prompt|query|answer|label|source|src|target|tgt|think|yes|no|true|false|positive|negative"
    r"|control|max|min|num|per|use|add|with)_token$"
)
"""Any other name that ends in `_token` is a secret's, as `upload_token` is."""
_NAME_OF_A_PLACE = re.compile(r"_(file|path|dir|env|var|name|column|field|type|url|uri)$")
"""`password_file` says where the secret is."""
_ARGUMENT_HOLDER = re.compile(r"|model|data|hparams|init_args|dict_kwargs")
"""What comes before an argument's own name. After anything else, the name is a key in an argument's value."""

_VOCABULARY_ITEM = re.compile(r"\s*(<.*>|\[/?[A-Z_\d]+\])\s*|\W+|[ Ġ▁]\w{1,11}")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)

_URL_PASSWORD = re.compile(r"(\w\w:/+[^\s/:@]*:)(?!\d+[/?])(?:[^\s/]+|[^\s@]{1,200})(?=@(?!sha256:))")
_DATABASE_PASSWORD = re.compile(r"((?:sql|postgres|db|redis|amqp)[\w+]{0,20}:/+[^\s/:@]*:)\d+/[^\s@?;]{1,200}(?=@)")
"""In other URLs, such as https://host:8080/a@b, this is a port and a path."""
_URL_TOKEN = re.compile(r"(https?:/+)[^\s/:@]+(?=@)")
_URL_SIGNATURE = re.compile(r"([?&](?:sig|key|[\w-]*signature)=)[^\s&\"']+", re.IGNORECASE)
_WEBHOOK_PATH = re.compile(
    r"""(hooks\.slack(?:-gov)?\.com/\w+/
    | discord(?:app)?\.com/api/(?:v\d+/)?webhooks/
    | (?:webhook|outlook)\.office(?:365)?\.com/webhook\w*/
    | api\.telegram\.org/bot
    )[\w/@:%-]+""",
    re.VERBOSE | re.IGNORECASE,
)
"""Whoever knows the path of such a URL can post with it."""
_NAME_IN_TEXT = re.compile(
    r"""(?<![\w.-])(?:
        --(?P<flag>[\w.-]*\w)[ ](?!-)               # --token X
        | (?P<assigned>[\w.-]+)=(?!=)               # token=X
        | (?P<quoted>[\w.-]+)\\?["']\s*:\s*         # "token": "X"
        | (?P<header>Authorization):[ ]\w+[ ]       # Authorization: Bearer X
        | (?P<key_header>(?i:x-[\w-]+|\w[\w-]*-(?:key|token))):[ ]?  # X-API-Key: X
    ) | [{,]\s{0,20}(?P<key>[\w.-]+):[ ]+           # {token: X}
    """,
    re.VERBOSE,
)
_VALUE_IN_TEXT = re.compile(
    r""" \\"[^"\\]*\\" | "(?:\\.|[^"\\])*" | '[^']*' | \[[^\]]*\] | \{[^}]*\} | ["']?[^\s&;,"')}]+ """, re.VERBOSE
)
_END_OF_A_PATH = re.compile(r"""/[^\s?&;#"']*$""")
_QUOTES = "\\\"'"
_NO_VALUE = ("", "None", "null", "True", "true", "False", "false")
_MIN_LENGTH_IN_TEXT = 8
"""A shorter value may be an ordinary word of a message."""

_remembered: set[tuple[str, str]] = set()
"""The last part of each remembered secret's name, and its value."""


def redact(value: Any, name: str = "") -> Any:
    """Return a copy of a text, a command line or nested settings, with `REDACTED` in place of each secret.

    Args:
        value: Anything but text, dicts, lists and tuples is returned as it is.
        name: The dotted name of the setting that has this value.
    """
    if isinstance(value, Mapping):
        return {_redact_key(key): redact(item, f"{name}.{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redact(item, item_name) for item_name, item in named_items(value, name))
    if _is_secret(name, value):
        return REDACTED
    if not isinstance(value, str):
        return value
    if value.startswith("--") and "=" in value:  # One argument of a command, whose value may have spaces.
        flag, _, given = value.partition("=")
        if " " not in flag and _is_secret(flag, given):
            return f"{flag}={REDACTED}"
    return _redact_text(value)


def redact_message(text: str) -> str:
    """Like `redact`, and also hide a remembered secret wherever it occurs. That would damage a setting."""
    for secret in sorted((value for _, value in tuple(_remembered)), key=len, reverse=True):
        if len(secret) >= _MIN_LENGTH_IN_TEXT:
            text = text.replace(secret, REDACTED)
    return _redact_text(text)


def redact_command(command: list[str]) -> list[str]:
    """Redact a command line. It may have a remembered secret under any flag, as in `-k X`."""
    return [redact_message(argument) for argument in redact(command)]


def redact_saved(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Redact an earlier launch's settings, for comparing them with this launch's, which are redacted already.

    A setting that is a secret in either launch gets this launch's value, so that it does not count as changed.
    """
    result = redact(saved)
    for name in (*saved, *current):
        before, now = result.get(name), current.get(name)
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            result[name] = redact_saved(before, now)
        elif is_placeholder(before) or is_placeholder(now):
            if name in current:
                result[name] = now
            else:
                result.pop(name, None)
    return result


def remember(value: Any, name: str = "", is_ignored: bool = False) -> None:
    """Note the secrets in a command line or in nested settings. In an ignored argument, every text is one."""
    if isinstance(value, dict):
        for key, item in value.items():
            remember(item, f"{name}.{key}", is_ignored)
    elif type(value) in (list, tuple):
        for item_name, item in named_items(value, name):
            remember(item, item_name, is_ignored)
    elif isinstance(value, str | os.PathLike):
        text = str(value)
        if text.startswith("--") and "=" in text:
            name, _, text = text.partition("=")
        if text not in (*_NO_VALUE, REDACTED) and (is_ignored or _is_secret(name, text)):
            _remembered.add((_last_part(name), text))


def named_items(items: Any, name: str) -> list[tuple[str, Any]]:
    """An item has its list's name. In a command line, the items after a flag have the flag's name too."""
    named = []
    item_name = name
    for item in items:
        is_flag = isinstance(item, str) and re.match(r"--?[a-zA-Z][\w.+-]*(=|$)", item) is not None
        if is_flag:
            named.append((name, item))
            item_name = name if "=" in item else f"{name}.{item}"
        else:
            named.append((item_name, item))
    return named


def is_placeholder(value: Any) -> bool:
    """Return whether the value is `REDACTED`, or a list or a dict of nothing else."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(is_placeholder, items))
    return isinstance(value, str) and value == REDACTED


def find_placeholders(value: Any, name: str = "") -> Iterator[str]:
    """Yield the name of each setting that has `REDACTED` anywhere in it, as that name is written in an option."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from find_placeholders(key, name)
            yield from find_placeholders(item, name if key == "init_args" else f"{name}.{key}".removeprefix("."))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from find_placeholders(item, name)
    elif isinstance(value, str | os.PathLike) and REDACTED in str(value):
        yield name


def _is_secret(name: str, value: Any) -> bool:
    if type(value) is int:  # In a dict, such as {"B-PASSWORD": 1}, it is the number of a label or a word.
        holder, _, own = name.rpartition(".")
        return _snake_case(own).endswith("password") and bool(_ARGUMENT_HOLDER.fullmatch(_last_part(holder)))
    if not isinstance(value, str) or value in _NO_VALUE or not name or name.endswith(".class_path"):
        return False
    last = _last_part(name)
    if (last, value) in _remembered:
        return True
    if (last.endswith("token") and _VOCABULARY_ITEM.fullmatch(value)) or (last == "pwd" and value.startswith("/")):
        return False
    if "webhook" in last and re.match(r"https?:/+[^/]+/.", value):
        return True
    return _is_secret_name(name) or (_is_ambiguous_name(name) and _looks_like_a_credential(value))


def _is_secret_name(name: str) -> bool:
    """Each part of a dotted name counts, so that all the texts under `credentials` are secrets."""
    parts = [_snake_case(part) for part in name.split(".")]
    if re.search("(^|_)token$", parts[-1]) and not _MODEL_TOKEN_NAME.search(parts[-1]):
        return True
    return any(_SECRET_NAME.search(p) and not _NAME_OF_A_PLACE.search(p) for p in parts)


def _is_ambiguous_name(name: str) -> bool:
    last = _last_part(name)
    return bool(_AMBIGUOUS_NAME.search(last)) and not _NAME_OF_A_PLACE.search(last)


def _looks_like_a_credential(value: str) -> bool:
    """A credential has a long random part. It is no sentence and no file's name."""
    if re.search(r"\s|\.[a-z][a-z\d]{1,7}$", value):
        return False
    return bool(_UUID.search(value)) or any(map(_looks_random, re.findall(r"[A-Za-z\d]{12,}", value)))


def _looks_random(text: str) -> bool:
    """Words and sizes, as in "ImageNet1000Classes", have few digits and seldom change the kind of character."""
    if sum(map(str.isdigit, text)) >= 5 and not text.isdigit():
        return True
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", text)
    return len(text) >= 16 and (text.isupper() or len(pieces) >= len(text) / 3)


def _last_part(name: str) -> str:
    return _snake_case(name.rpartition(".")[2])


def _snake_case(name: str) -> str:
    """Return "api_key" for "apiKey", "--api-key" and "API_KEY_2"."""
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def _redact_key(key: Any) -> Any:
    """A key may be a URL, as in a dict of data sources and their weights."""
    return _redact_text(key) if isinstance(key, str) else key


def _redact_text(text: str) -> str:
    """Hide the passwords of URLs, and the values that follow a secret's name."""
    redacted = text
    for pattern in (_URL_PASSWORD, _DATABASE_PASSWORD, _URL_TOKEN, _URL_SIGNATURE, _WEBHOOK_PATH):
        redacted = pattern.sub(rf"\1{REDACTED}", redacted)
    pieces = []
    end = 0
    for name in _NAME_IN_TEXT.finditer(redacted):
        setting = name[name.lastgroup or 0]
        if name.start() < end or not (_is_secret_name(setting) or _is_ambiguous_name(setting)):
            continue
        value = _VALUE_IN_TEXT.match(redacted, name.end())
        if value and _is_secret_in_text(setting, value[0]) and not _is_ordinary_assignment(name, value[0]):
            quote = value[0].removesuffix(value[0].lstrip(_QUOTES))
            pieces += [redacted[end : value.start()], quote, REDACTED, quote]
            end = value.end()
    redacted = "".join([*pieces, redacted[end:]])
    return text if redacted == text else redacted  # This keeps a subclass of `str`.


def _is_secret_in_text(name: str, written: str) -> bool:
    value = written.strip(_QUOTES)
    is_template = re.fullmatch(r"\{\w*\}", value)  # As in the prompt "token={token}".
    return not is_template and _is_secret(name, value)


def _is_ordinary_assignment(name: re.Match[str], value: str) -> bool:
    """Return whether this names a folder, as in data/auth=basic/a.bin, or a word, as in "Reply with token=YES"."""
    setting, before = name["assigned"], name.string[max(0, name.start() - 200) : name.start()]
    value = value.partition("/")[0]
    if not setting or before.endswith(("?", "&")) or _looks_like_a_credential(value):
        return False
    if _END_OF_A_PATH.search(before):  # A sweep's folder may be named after a real `password` or `api_key`.
        return not re.search("pass|pwd|key", _last_part(setting))
    return setting == "token" and re.fullmatch(r"[A-Za-z]{1,8}", value) is not None
