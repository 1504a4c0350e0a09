"""A resume from a store that is as slow as S3 on each connection. As a program, it times one `fit`."""

from __future__ import annotations

import json
import re
import sys
import time
from pathlib import Path

import boto3  # noqa: F401  # Importing is not a part of the time.
import torch
import torch._dynamo
from torch import nn

import dtrainer as dt
from benchmarks.memory import peak_mib
from tests.support.s3_server import BUCKET, Store

BYTES_PER_S, LATENCY_S = 90e6, 0.025
WIDTH, LAYERS = 2048, 40
"""With AdamW's state, that is a checkpoint of 2 GB."""


class SlowStore(Store):
    """It answers reads of the `large` objects itself, since moto copies a whole object for each."""

    def __init__(self) -> None:
        self.large: dict[str, bytes] = {}
        super().__init__()

    def _answer(self, environ, start_response):
        time.sleep(LATENCY_S)
        data = self.large.get(environ["PATH_INFO"].removeprefix(f"/{BUCKET}/"))
        if data is None or environ["REQUEST_METHOD"] != "GET":
            return super()._answer(environ, start_response)
        first, last = map(int, re.findall(r"\d+", environ["HTTP_RANGE"]))
        time.sleep((last + 1 - first) / BYTES_PER_S)
        start_response("206 Partial Content", [("ETag", '"1"'), ("Content-Length", str(last + 1 - first))])
        return [data[first : last + 1]]


class Wide(dt.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def main(results: str, run_dir: str) -> None:
    """The second call finds the run finished, so it loads all of the checkpoint and trains nothing."""
    model, trainer = Wide(), dt.Trainer(run_dir, max_steps=1, device="cpu")
    start_s = time.perf_counter()
    trainer.fit(model, [torch.ones(2, WIDTH)])
    Path(results).write_text(json.dumps({"seconds": time.perf_counter() - start_s, "peak_mib": peak_mib()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
