"""`dtrainer export --push`: uploads an export to the Hugging Face Hub, with a model card."""

from __future__ import annotations

import fnmatch
import importlib.util
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dtrainer.checkpoint import export as exporting
from dtrainer.cli import weights
from dtrainer.cli.console import say
from dtrainer.cli.model_card import is_local, write_card
from dtrainer.errors import UsageError
from dtrainer.storage import Location

_OF_AN_EARLIER_MODEL = ("*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json", "*.jinja")
"""If they stayed, `from_pretrained` might open them in the place of the new files."""


def push(source: Location, which: str | None, ema: bool | None, merges: bool, name: str, is_public: bool) -> str:
    """Upload in one commit, and return the model's URL."""
    if importlib.util.find_spec("huggingface_hub") is None:
        raise UsageError("--push needs huggingface_hub. In dtrainer's source folder, run pip install '.[hf]'.")
    import huggingface_hub as hub

    checkpoint = weights.read(source, which, prefers_best=True, only=("state", "settings", *exporting.STATES))
    api = hub.HfApi()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")
        is_folder = merges or weights.find_recipe_state(checkpoint)
        folder.mkdir()
        states = dict(checkpoint.states)
        weights.export_checkpoint(
            checkpoint, source, folder if is_folder else folder / "model.safetensors", ema, merges
        )
        write_card(folder, name, checkpoint.step, states["settings"], states["state"]["metrics"])
        _mention_local_base(folder)
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("[!.]*") if path.is_file()}
        with _explaining_errors(name):
            url = api.create_repo(name, private=not is_public, exist_ok=True)
            if not (is_public or api.model_info(url.repo_id).private):
                raise UsageError(f"{url.repo_id} is public. To upload there, add --public. Or choose another name.")
            operations: list[Any] = [hub.CommitOperationAdd(*each) for each in files.items()]
            for earlier in set(api.list_repo_files(url.repo_id)) - files.keys():
                if "/" not in earlier and any(fnmatch.fnmatch(earlier, pattern) for pattern in _OF_AN_EARLIER_MODEL):
                    operations.append(hub.CommitOperationDelete(earlier))
            api.create_commit(url.repo_id, operations, commit_message=f"Upload the weights of step {checkpoint.step}")
    return str(url)


def _mention_local_base(folder: Path) -> None:
    if (file := folder / "adapter_config.json").exists():
        base = json.loads(file.read_text("utf-8"))["base_model_name_or_path"]
        if is_local(base):
            say(f"The adapter names its base as {base}, which only this machine has. With --merge it needs none.")


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except UsageError:
        raise
    except errors.HfHubHTTPError as error:
        advice = " Run hf auth login with a token that may write." if error.response.status_code in (401, 403) else ""
        raise UsageError(f"The Hub has refused the upload to {name}.{advice}\n{error}") from None
    except Exception as error:  # Its HTTP library's errors have no class in common with Python's.
        raise UsageError(f"Cannot upload to {name}: {type(error).__name__}: {error}") from None
