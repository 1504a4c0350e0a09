"""Reduces the gradients and the step statistics with `DistributedDataParallel`.

An all-reduce of its own for the statistics would make a short step 1.3 to 1.65 times as slow. So DDP is given one extra
parameter, and the backward pass sets that parameter's gradient to the statistics. DDP then reduces them in one of its
buckets, along with the real gradients.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dtrainer import _compat, devices
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.parallel.buffers import broadcast_persistent_buffers, dense_persistent_buffers
from dtrainer.parallel.ddp.parameters import ReducedParameters
from dtrainer.parallel.strategy import GradientReducer, RunHooks, StepStats
from dtrainer.stopwatch import Stopwatch

_SUMMED_NUMBERS = len(StepStats._fields) + 2
"""The last two count the ranks on which `requires_grad` has changed, and the ranks that read that count."""


class DDPReducer(GradientReducer):
    """Runs all micro-batches but the last under `no_sync`, so that a step reduces its gradients once."""

    def __init__(self, model: nn.Module, world: World, options: dict[str, Any]) -> None:
        self._model, self._world, self._options = model, world, options
        self._parameters = ReducedParameters(model, world)
        has_float64 = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in model.parameters())
        self.stats_dtype = torch.float64 if has_float64 else torch.float32
        self.wait_timer = Stopwatch(world.device)
        """From the end of this rank's backward pass to the arrival of the reduced gradients."""
        self._allows_unused = options["find_unused_parameters"] or options["static_graph"]
        self._broadcasts_buffers = False

        # What a step's earlier calls leave for its last backward pass.
        self._is_last_pass = self._counts_last_loss = self._has_loss = self._has_changed = False
        self._own_stats = StepStats(0, 0.0, 0.0, 0.0)
        self._unreached: list[Tensor] = []
        """The parameters that DDP waits for, and that the last loss does not reach: it is None, or they are frozen."""
        self._stats_output: Tensor | None = None

        # What the last backward pass leaves for `finish_step`.
        self._reads_change = False
        self._without_gradient: set[Tensor] = set()
        self._wrap()

    def start_pass(self, is_last: bool) -> None:
        self._is_last_pass = is_last
        if self._is_outdated:
            self.close()
            self._wrap()

    def before_last_pass(self, stats: StepStats, counts_loss: bool) -> None:
        self._own_stats = stats
        self._counts_last_loss = counts_loss

    def forward(self, compute_loss: Callable[[], Tensor | None]) -> Tensor | None:
        if self._is_last_pass:
            loss, self._stats_output = self._ddp(functools.partial(self._last_forward, compute_loss))
        else:
            with self._ddp.no_sync():
                loss = self._ddp(compute_loss)
        self._has_loss = self._has_loss or loss is not None
        return loss

    def backward(self, loss: Tensor | None, loss_weight: Tensor | None) -> None:
        if self._is_last_pass:
            self._last_backward(loss, loss_weight)
        elif loss is not None:
            loss.backward(loss_weight)

    def finish_step(self, stats: StepStats) -> StepStats:
        if not _compat.ddp_reduced_all_gradients(self._ddp):
            raise self._unused_parameters_error()
        *sums, changed_ranks, reading_ranks = self._read_sums()
        if self._allows_unused:
            self._parameters.drop_empty_sparse_gradients()
        if self._reads_change and round(float(changed_ranks)):
            if round(float(reading_ranks)) < self._world.size:
                raise self._partial_change_error()
            self._parameters.reconcile(self._without_gradient)
            self._is_outdated = True
        if self._is_first_step:
            self._end_first_step()
        self._has_loss = False
        return StepStats(*sums)

    def after_step_with_idle_ranks(self) -> None:
        if self._broadcasts_buffers:  # A buffer may have got its size in this step, on the other ranks only.
            broadcast_persistent_buffers(self._model, self._world)

    def close(self) -> None:
        _compat.remove_ddp_hooks(self._ddp)

    def _wrap(self) -> None:
        self._module = _StepModule(self._model, self.stats_dtype, self._world.device)
        # This hook's callback is queued before that of DDP, which is the one that waits.
        start_timer = self.wait_timer.start
        self._module.stats.register_hook(lambda gradient: _compat.call_after_backward(start_timer))
        with self._parameters.only_reduced_trainable():
            self._ddp = DistributedDataParallel(self._module, **self._options)
        self._is_first_step, self._is_outdated = True, False
        self._hook_counts: Counter[Tensor] = Counter(self._parameters.reduced)
        """How often DDP expects its hook on each parameter to run in a backward pass. With `static_graph` that is as
        often as in the first step: never for an unused parameter, and twice for one in two reentrant checkpoints."""

    def _last_forward(self, compute_loss: Callable[[], Tensor | None]) -> tuple[Tensor | None, Tensor]:
        """Return the loss, and a tensor whose gradient goes to the parameter for the statistics."""
        loss = compute_loss()
        self._has_changed = self._parameters.have_changed()
        if loss is not None and not self._has_changed:
            self._unreached = []
            # A view, because DDP's search for unused parameters starts from the outputs' graph.
            return loss, self._module.stats.view(-1) if self._allows_unused else self._module.stats
        self._unreached = [each for each in self._parameters.reduced if loss is None or not each.requires_grad]
        return loss, self._with_hooks_of_unreached(self._module.stats, repeat=0)

    def _with_hooks_of_unreached(self, tensor: Tensor, repeat: int) -> Tensor:
        """Return `tensor` with a backward pass that runs the hooks which DDP still expects after `repeat` of them."""
        parameters = [parameter for parameter in self._unreached if self._hook_counts[parameter] > repeat]
        with self._parameters.only_reduced_trainable():
            return RunHooks.apply(tensor, *parameters)

    def _last_backward(self, loss: Tensor | None, loss_weight: Tensor | None) -> None:
        """Run the backward pass in which DDP reduces the gradients, and the statistics with them."""
        # On a GPU, reading a sum waits for the device. So there, a rank reads whether `requires_grad` has changed only
        # if it saw a change itself, or could not have seen one.
        self._reads_change = self._has_changed or not self._has_loss or devices.is_free_to_read(self._module.stats)
        self._without_gradient = {parameter for parameter in self._unreached if parameter.grad is None}
        if self._unreached or self._allows_unused:
            self._parameters.fill_missing_sparse_gradients()
        stats = self._own_stats
        if loss is not None and self._counts_last_loss:
            stats = stats._replace(loss_count=stats.loss_count + 1, loss_sum=stats.loss_sum + devices.to_number(loss))
        numbers = [*stats, self._has_changed, self._reads_change]

        stats_output, self._stats_output = self._stats_output, None
        assert stats_output is not None
        if self._unreached:  # A backward pass runs a hook at most once, so each further time needs its own pass.
            for repeat in range(1, max(self._hook_counts.values(), default=0)):
                self._with_hooks_of_unreached(stats_output.new_zeros(()).requires_grad_(), repeat).backward()
        outputs, gradients = [stats_output], [self._to_tensor(numbers)]
        if loss is not None:
            assert loss_weight is not None
            outputs, gradients = [loss, *outputs], [loss_weight, *gradients]
        self._module.stats.grad = None
        self._backward(outputs, gradients)
        self.wait_timer.stop()

    def _read_sums(self) -> list[Number]:
        sums = self._module.stats.grad
        assert sums is not None
        return sums.tolist() if devices.is_free_to_read(sums) else list(sums.to(torch.float64, copy=True).unbind())

    def _backward(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        try:
            if self._is_first_step:
                self._backward_and_count_hooks(outputs, gradients)
            else:
                torch.autograd.backward(outputs, gradients)
        except RuntimeError as error:
            if _compat.DDP_HOOK_RAN_TWICE in str(error):
                raise reentrant_error() from error
            raise

    def _backward_and_count_hooks(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        with ExitStack() as stack:
            with self._parameters.only_reduced_trainable():  # A frozen parameter refuses a hook.
                counts = stack.enter_context(_compat.counting_gradients(self._parameters.reduced))
            torch.autograd.backward(outputs, gradients)
        if self._options["static_graph"]:
            self._hook_counts = counts
        elif max(counts.values(), default=0) > 1:
            # DDP itself misses a second gradient that comes after it has finished, and leaves that one unreduced.
            raise reentrant_error()

    def _end_first_step(self) -> None:
        """Deal with what a model shows only when it first runs."""
        self._is_first_step = False
        if self._ddp.broadcast_buffers:
            # DDP's own broadcast needs equal shapes, and a rank without a batch has not sized its buffers.
            broadcast_persistent_buffers(self._model, self._world)
            self._broadcasts_buffers = bool(dict(dense_persistent_buffers(self._model)))
        if self._options["static_graph"]:
            # A rank without a loss ran each hook once. If a real loss gives other counts, DDP must learn them anew.
            own = [bool(self._unreached), self._hook_counts != Counter(self._parameters.reduced)]
            ranks_without_loss, ranks_with_other_counts = self._world.sync.point("the end of DDP's first step", own)
            if ranks_without_loss and ranks_with_other_counts:
                self._is_outdated = True

    def _to_tensor(self, numbers: Sequence[Number]) -> Tensor:
        """Return the numbers on the device, without waiting for it, and scaled so that DDP's mean is their sum."""
        world_size, device = self._world.size, self._world.device
        floats = [0.0 if isinstance(number, Tensor) else number * world_size for number in numbers]
        tensor = torch.tensor(floats, dtype=self.stats_dtype, device="cpu")
        if devices.is_gpu(device):
            tensor = tensor.pin_memory().to(device, non_blocking=True)
        for index, number in enumerate(numbers):
            if isinstance(number, Tensor):
                tensor[index] = number * world_size
        return tensor

    def _unused_parameters_error(self) -> UsageError:
        unused = [name for name, p in self._model.named_parameters() if p.requires_grad and p.grad is None]
        return UsageError(
            f"The loss did not use {listing(unused) or 'some parameters'} on this rank, so DDP cannot reduce the "
            "gradients. Freeze what is never used with requires_grad_(False), or pass "
            "parallel=dt.DDP(find_unused_parameters=True)."
        )

    def _partial_change_error(self) -> UsageError:
        return UsageError(
            f"requires_grad of {listing(self._parameters.changed_names(), 4) or 'some parameters'} changed on some "
            "ranks and not on others, which the others cannot notice on GPUs. Change it alike for all batches of a "
            "step, for example according to trainer.step."
        )


def reentrant_error() -> UsageError:
    return UsageError(
        "A parameter got a gradient after it was taken as complete. Reentrant activation checkpointing causes "
        "that, with find_unused_parameters or with a block that is used twice. Pass use_reentrant=False to "
        "torch.utils.checkpoint.checkpoint."
    )


class _StepModule(nn.Module):
    """The module that DDP wraps. DDP reduces gradients only if the loss was computed inside its `forward`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.stats = nn.Parameter(torch.zeros(_SUMMED_NUMBERS, dtype=dtype, device=device))

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()

    def named_buffers(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Tensor]]:
        """DDP broadcasts these in each step. A non-persistent buffer may be a cache whose size differs by rank."""
        return dense_persistent_buffers(self)
