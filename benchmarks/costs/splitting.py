"""Tensor and context parallelism on a small Llama, under torchrun. Each probe writes its figures as JSON."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.optim.optimizer import register_optimizer_step_post_hook

import dtrainer as dt
from benchmarks.memory import MIB, give_freed_memory_back, peak_mib
from dtrainer.distributed.gloo_threads import batch_scheduling
from dtrainer.recipes.causal_lm import CausalLM

VOCABULARY, TOKENS, STEPS, WARMUP_STEPS, LONG_SEQUENCE = 4096, 512, 10, 4, 16_000


def save_llama(folder: str, width: int) -> str:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, max_position_embeddings=LONG_SEQUENCE)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(name := f"{folder}/model")  # Only rank 0 writes.
    return broadcast(name)


def batches(length: int, count: int) -> list[dict[str, torch.Tensor]]:
    rows = torch.randint(VOCABULARY, (count, 1, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def with_dtrainer(name: str, option: str, data: list, *callbacks: dt.Callback) -> None:
    parallel = dt.FSDP(**{option: dist.get_world_size()})
    settings = {"checkpoint_every": None, "gradient_clip_norm": 1.0, "device": "cpu", "callbacks": callbacks}
    trainer = dt.Trainer(f"{name}/run-{broadcast(time.time())}", max_epochs=1, parallel=parallel, **settings)
    trainer.fit(CausalLM(name, samples=0), data)


def broadcast(value: object) -> object:
    dist.broadcast_object_list(values := [value])
    return values[0]


def attend_across_ranks(module, query, key, value, attention_mask, scaling=None, **_):
    size = dist.get_world_size()

    def exchange(tensor: torch.Tensor) -> torch.Tensor:
        return collectives.all_to_all_single_autograd(tensor.contiguous(), None, None, dist.group.WORLD)

    parts = (exchange(each[0].unflatten(0, (size, -1))).transpose(0, 1).flatten(1, 2) for each in (query, key, value))
    output = F.scaled_dot_product_attention(*(each[None] for each in parts), is_causal=True, scale=scaling)
    return exchange(output[0].transpose(0, 1).unflatten(0, (size, -1))).transpose(0, 1).flatten(1, 2)[None], None


def by_hand(name: str, option: str, data: list) -> None:
    """The same layout with torch's parts alone. It has no clipping, which fails on such a mesh."""
    size, is_tensor = dist.get_world_size(), option == "tensor_parallel"
    mesh = init_device_mesh("cpu", (1, size) if is_tensor else (size, 1), mesh_dim_names=("shard", "tensor"))
    transformers.AttentionInterface.register("across_ranks", attend_across_ranks)
    net = transformers.LlamaForCausalLM.from_pretrained(
        name, attn_implementation="sdpa" if is_tensor else "across_ranks"
    )
    if is_tensor:
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        plan = {f"model.{path}": styles[style]() for path, style in net.config.base_model_tp_plan.items()}
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
        parallelize_module(net, mesh["tensor"], plan | {"lm_head": ColwiseParallel(use_local_output=False)})
    for unit in (*net.model.layers, net):
        fully_shard(unit, mesh=mesh["shard"])
    optimizer = torch.optim.AdamW(net.parameters(), 5e-5, fused=True)
    for batch in data:
        ids = batch["input_ids"]
        rows = torch.cat([ids, torch.arange(ids.shape[1])[None], F.pad(ids, (-1, 1), value=-100)])
        ids, positions, targets = rows if is_tensor else rows.chunk(size, 1)[dist.get_rank()]
        optimizer.zero_grad()
        with loss_parallel():
            logits = net(input_ids=ids[None], position_ids=positions[None], use_cache=False).logits
            (
                F.cross_entropy(logits[0], targets) if is_tensor else F.nll_loss(logits[0].log_softmax(1), targets)
            ).backward()
        optimizer.step()


def step_s(train: Callable[[], None]) -> float:
    ends: list[float] = []
    with register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter())), batch_scheduling():
        train()
    return statistics.median(
        after - before for before, after in zip(ends[WARMUP_STEPS:-1], ends[WARMUP_STEPS + 1 :], strict=True)
    )


def race(folder: str, option: str, rounds: str) -> dict[str, list[float]]:
    name, data = save_llama(folder, 256), batches(TOKENS, STEPS)
    loops = {"dtrainer": lambda: with_dtrainer(name, option, data), "hand": lambda: by_hand(name, option, data)}
    by_round = [{who: step_s(loop) for who, loop in loops.items()} for _ in range(int(rounds))]
    return {who: [each[who] for each in by_round] for who in loops}


def memory(folder: str) -> dict[str, float]:
    """Return what one long sequence adds to the largest rank's resident memory."""

    class Before(dt.Callback):
        def on_epoch_start(self, trainer: dt.Trainer) -> None:
            self.mib = psutil.Process().memory_info().rss / MIB

    give_freed_memory_back()
    with_dtrainer(save_llama(folder, 128), "context_parallel", batches(LONG_SEQUENCE, 1), before := Before())
    dist.all_reduce(added := torch.tensor(peak_mib() - before.mib), dist.ReduceOp.MAX)
    return {"mib": float(added)}


if __name__ == "__main__":
    results, probe, *arguments = sys.argv[1:]
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        Path(results).write_text(json.dumps(globals()[probe](scratch, *arguments)))
        dist.barrier()
