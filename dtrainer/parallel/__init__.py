"""How a model is spread over the ranks. `strategy.py` has the interface, and the other files implement it."""

from __future__ import annotations

from dtrainer.config import TrainerConfig
from dtrainer.distributed import World
from dtrainer.distributed.mesh import Layout
from dtrainer.errors import UsageError
from dtrainer.hosting import state_owner
from dtrainer.module import Module
from dtrainer.parallel.ddp.strategy import DDP, DDPStrategy, DeterministicStrategy
from dtrainer.parallel.fsdp.options import FSDP
from dtrainer.parallel.full_model import FullModelStrategy
from dtrainer.parallel.strategy import SHARDING_ATTRIBUTE, Strategy

__all__ = ["DDP", "FSDP", "Strategy", "layout_of", "make_strategy"]


def layout_of(parallel: DDP | FSDP) -> Layout:
    if isinstance(parallel, FSDP):
        return Layout(parallel.replicas, parallel.context_parallel, parallel.tensor_parallel)
    return Layout()


def make_strategy(parallel: DDP | FSDP, model: Module, world: World, config: TrainerConfig) -> Strategy:
    """Return the strategy for the trainer's `parallel` argument. One rank has nothing to reduce, and needs no DDP."""
    if isinstance(parallel, FSDP):
        parallel._check_model(model)
    if isinstance(parallel, FSDP) and world.has_group:
        from dtrainer.parallel.fsdp.strategy import FSDPStrategy

        return FSDPStrategy(model, world, parallel)
    if SHARDING_ATTRIBUTE in vars(state_owner(model)):
        raise UsageError(
            "An earlier call has sharded this model with FSDP. Pass the same parallel=dt.FSDP(...) to this trainer, or "
            "build the model again, and load dt.load_weights(run_dir) into it."
        )
    if isinstance(parallel, FSDP):
        parallel._check_for_one_process(model, world.device)
    elif config.deterministic:
        return DeterministicStrategy(model, world, parallel.options)
    if world.size == 1 or world.is_simulated:  # `estimate` adds DDP's memory itself.
        return FullModelStrategy(model, world)
    return DDPStrategy(model, world, parallel.options)
