"""What may be recorded of a LightningModule's or a datamodule's `hparams`."""

from __future__ import annotations

from typing import Any

from dtrainer.redaction import REDACTED, redact


def without_secrets(hparams: Any) -> Any:
    """Return `hparams` or, if they have secrets, a copy of the same type without those.

    An argument that is a secret is left out, so that `load_from_checkpoint` asks for it, and passes no placeholder.
    """
    redacted = {name: redact(value, str(name)) for name, value in hparams.items()}
    changed = {name for name, value in hparams.items() if redacted[name] is not value and redacted[name] != value}
    if not changed:
        return hparams
    kept = {name: redacted[name] if name in changed else value for name, value in hparams.items()}
    return type(hparams)({name: value for name, value in kept.items() if value is not REDACTED})
