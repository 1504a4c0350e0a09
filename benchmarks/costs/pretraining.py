"""How a pre-training run's start, resume and memory depend on the size of its corpus."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import numpy as np
import transformers

import dtrainer as dt
from benchmarks.memory import peak_mib
from dtrainer.recipes.hf import token_shards
from dtrainer.recipes.pretraining import Corpus, LanguageModel

MODEL = "distilbert/distilgpt2"
STEPS = 20
"""In each launch."""


def generate(folder: Path, tokens: int) -> None:
    """Write shards of random tokens."""
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(MODEL), np.random.default_rng(0)
    index = token_shards.new_index(tokenizer)
    folder.mkdir()
    for start in range(0, tokens, token_shards.SHARD_TOKENS):
        size = min(token_shards.SHARD_TOKENS, tokens - start)
        token_shards.add_shard(folder, index, draw.integers(len(tokenizer), size=size, dtype=np.uint16))
    token_shards.add_shard(folder, index, None, is_complete=True)


class FirstStep(dt.Callback):
    time_s = None

    def on_step_end(self, trainer):
        self.time_s = self.time_s or time.perf_counter()


def main(results: str, folder: str, tokens: str, launch: str) -> None:
    """Launch 0 generates the corpus, launch 1 starts a run, and later ones resume it."""
    measured = {}
    if launch == "0":
        generate(Path(folder) / "shards", int(tokens))
    else:
        model = LanguageModel(MODEL, {"n_layer": 1, "n_embd": 16, "n_head": 2}, schedule="constant")
        data = Corpus(MODEL, f"{folder}/shards", sequence_length=128, batch_size=2, val_sequences=0)
        first_step, max_steps = FirstStep(), STEPS * int(launch)
        trainer = dt.Trainer(
            f"{folder}/run", max_steps=max_steps, global_batch_size=4, callbacks=[first_step], device="cpu"
        )
        start_s = time.perf_counter()
        trainer.fit(model, datamodule=data)
        for index in range(10**9, 10**9 + 20_000):  # As many reads as a long run makes, from all over the corpus.
            data.train_set[index]
        measured = {"first_step_s": first_step.time_s - start_s, "peak_mib": max(trainer.world.gather(peak_mib()))}
        if not trainer.world.is_main:
            return
    Path(results).write_text(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
