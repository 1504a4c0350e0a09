"""Logged texts and images: turning them into bytes, and bringing them to rank 0."""

from __future__ import annotations

import base64
import importlib.util
import io
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from dtrainer.distributed import World
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.metrics.rows import check_name, readable

Kind = Literal["text", "image"]
KINDS = ("text", "image")
_CHANNELS = (1, 3, 4)
_MAX_QUOTED_NAME = 180
"""The name becomes that of a folder, along with a phase and a loader's suffix."""


@dataclass(frozen=True)
class Media:
    """A text or an image that the module has logged.

    Attributes:
        name: As it was logged, with the loader's suffix if there are several.
        phase: "train", "val" or "test".
        step: The step of the row that it came with.
        kind: "text" or "image".
        data: The text in UTF-8, or the image as a PNG file.
    """

    name: str
    phase: str
    step: int
    kind: Kind
    data: bytes


class LoggedMedia:
    """Keeps the last text or image of each name for one row. Over the ranks, the last is that of the latest batch."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._items: dict[str, tuple[int, Kind, bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, name: str, kind: str, value: Any, batch_idx: int) -> None:
        """`batch_idx` is -1 outside a step method."""
        if len(quote(name := check_name(name), safe="")) > _MAX_QUOTED_NAME:
            raise UsageError(f"The name {name!r} is too long for a folder. Log the {kind} under a shorter one.")
        if kind == "text":
            self._items[name] = batch_idx, "text", _as_utf8(name, value)
        else:
            self._items[name] = batch_idx, "image", _as_png(name, value)

    def take(self) -> dict[str, tuple[Kind, bytes]]:
        """Return all ranks' items on rank 0, and forget them. Every rank must call this."""
        own, self._items = self._items, {}
        merged = self._world.data.reduce_to_main(own, lambda _, *items: max(items, key=lambda item: item[0]))
        return {name: (kind, data) for name, (_, kind, data) in merged.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: [index, kind, base64.b64encode(data).decode()] for name, (index, kind, data) in self._items.items()
        }

    def merge(self, state: dict[str, Any]) -> None:
        """Add what some rank's `state_dict` contains."""
        self._merge({name: (index, kind, base64.b64decode(data)) for name, (index, kind, data) in state.items()})

    def _merge(self, items: dict[str, tuple[int, Kind, bytes]]) -> None:
        for name, item in items.items():
            if name not in self._items or item[0] > self._items[name][0]:
                self._items[name] = item


def _as_utf8(name: str, text: Any) -> bytes:
    if not isinstance(text, str):
        raise UsageTypeError(f"The text logged as {name!r} is a {type(text).__name__}; expected a str.")
    return readable(text).encode()


def _as_png(name: str, image: Any) -> bytes:
    if importlib.util.find_spec("PIL") is None:
        raise UsageError("log_image needs the package pillow, which is not installed. Run pip install pillow.")
    from PIL import Image

    file = io.BytesIO()
    if isinstance(image, Tensor | np.ndarray):
        Image.fromarray(_as_pixels(name, image)).save(file, "png")
    elif isinstance(image, Image.Image):
        image.convert("RGBA" if image.has_transparency_data else "RGB").save(file, "png")
    elif isinstance(image, io.BytesIO):  # `log_image` has rendered a figure.
        file = image
    else:
        raise UsageTypeError(
            f"The image logged as {name!r} is a {type(image).__name__}; expected a tensor, an array, a PIL image or a "
            "matplotlib figure."
        )
    return file.getvalue()


def _as_pixels(name: str, image: Tensor | np.ndarray) -> np.ndarray:
    """Return bytes of the shape (H, W) or (H, W, C). If both layouts fit, a tensor is (C, H, W) and an array is not."""
    values = image.cpu() if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    if values.ndim == 3 and len(values) in _CHANNELS and (isinstance(image, Tensor) or image.shape[2] not in _CHANNELS):
        values = values.permute(1, 2, 0)
    if not values.numel() or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _CHANNELS)):
        raise UsageError(
            f"The image logged as {name!r} has shape {tuple(image.shape)}; expected (H, W), (C, H, W) or (H, W, C), "
            "with 1, 3 or 4 channels. To show a batch, put its images side by side: torch.cat(list(images), dim=-1)."
        )
    scale = 255 if values.is_floating_point() or values.dtype == torch.bool else 1
    values = (values.float() * scale).nan_to_num().clamp(0, 255).round().to(torch.uint8)
    return (values.squeeze(2) if values.ndim == 3 else values).numpy()
