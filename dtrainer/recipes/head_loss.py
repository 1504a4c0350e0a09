"""The cross-entropy of a language model's head, without all logits in memory, and without making any twice.

With a large vocabulary, the logits take more memory than anything else. So they are made a chunk at a time. A
cross-entropy's gradient with respect to its logits is known at once, as `softmax(logits) - one_hot(target)`. So each
chunk's backward pass through the head runs right after its forward pass. The real backward pass scales the results.

Under tensor parallelism each rank has the logits of some tokens, and the ranks exchange three numbers for each row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtrainer import shards
from dtrainer.compiling import CompiledOrEager

_MIN_CHUNK_TOKENS = 256
_LOGITS_IN_A_CHUNK_ON_GPU = 2**27


@dataclass(frozen=True)
class HeadShape:
    """What a model does around its head: `logits = cap * tanh(scale * head(input_scale * hidden) / cap)`."""

    input_scale: float = 1.0
    scale: float = 1.0
    cap: float | None = None

    def finish(self, outputs: Tensor) -> Tensor:
        logits = outputs.float() if outputs.itemsize < 4 else outputs
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def losses_and_hits(logits: Tensor, targets: Tensor, part: Any = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's loss, whether its target is the likeliest token, and the log-probabilities.

    A target below 0 has the loss 0, and is no hit. With a `VocabularyPart`, the logits are only this rank's.
    """
    counts = targets >= 0
    if part is None:
        log_probabilities = logits.log_softmax(1)
        of_targets = log_probabilities.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        return (
            torch.where(counts, -of_targets, 0),
            counts & (of_targets >= log_probabilities.amax(1)),
            log_probabilities,
        )
    columns, is_own = _columns_of(targets, logits, part)
    own = [logits.logsumexp(1), logits.gather(1, columns)[:, 0].where(is_own, 0), logits.detach().amax(1)]
    totals, of_targets, largest = part.stack(torch.stack(own)).unbind(1)
    total, of_targets = totals.logsumexp(0), of_targets.sum(0)
    return torch.where(counts, total - of_targets, 0), counts & (of_targets >= largest.amax(0)), logits - total[:, None]


def _columns_of(targets: Tensor, logits: Tensor, part: Any) -> tuple[Tensor, Tensor]:
    """Return an index into each row of the logits, and whether the target is there."""
    columns = targets - part.first_token if part else targets
    inside = columns.clamp(0, logits.shape[1] - 1)
    return inside[:, None], inside == columns


def _run_chunk(
    outputs: Tensor, targets: Tensor, shape: HeadShape, part: Any, needs_gradient: bool
) -> tuple[Tensor, Tensor, Any]:
    """Also return the gradient of the losses' sum with respect to the head's outputs. Ignored rows are not zeroed."""
    logits = shape.finish(outputs)
    losses, hits, log_probabilities = losses_and_hits(logits, targets, part)
    if not needs_gradient:
        return losses, hits, None
    columns, is_own = _columns_of(targets, logits, part)
    if torch.compiler.is_compiling():  # The compiler fuses this form, and never stores a float32 logit.
        is_target = torch.arange(logits.shape[1], device=logits.device) == columns.where(is_own[:, None], -1)
        gradient = log_probabilities.exp() - is_target.to(logits.dtype)
    else:
        gradient = log_probabilities.exp_().scatter_add_(1, columns, -is_own[:, None].to(logits.dtype))
    if shape.cap is not None:
        gradient = gradient * (1 - (logits / shape.cap).square())
    return losses, hits, (gradient if shape.scale == 1 else gradient * shape.scale).to(outputs.dtype)


@functools.cache
def _compiled_run_chunk() -> Callable[..., Any]:
    return CompiledOrEager(torch.compile(_run_chunk), _run_chunk, "The loss runs")


@dataclass
class HeadLoss:
    """Args:
    head: The model's output layer. It may have adapters, be sharded by itself, or be split by its tokens.
    shape: What the model does around it.
    compiles: Compile the part between the head's two passes.
    """

    head: nn.Module
    shape: HeadShape
    compiles: bool = False

    def total(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Take a hidden state and a target for each token. Return the sum of the losses, and the number of hits."""
        losses, hits = self._inside_head(hidden, targets, has_one_weight=True)
        return losses.sum(), hits.sum()

    def by_token(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's loss and hit, for an objective that weighs them differently, as one of sequences does."""
        return self._inside_head(hidden, targets, has_one_weight=False)

    def _inside_head(self, hidden: Tensor, targets: Tensor, has_one_weight: bool) -> tuple[Tensor, Tensor]:
        hidden = hidden if self.shape.input_scale == 1 else hidden * self.shape.input_scale
        head = self.head
        is_split = shards.tensor_parallel_dim(getattr(head, "weight", None)) == 0
        if not (is_split or hasattr(head, "unshard")):
            return self._run(head, hidden, targets, has_one_weight)
        # FSDP gathers the head when it is called. So all of a rank's chunks run inside one call.
        layer = head.forward
        run = self._run_own_tokens if is_split else functools.partial(self._run, layer)
        head.forward = functools.partial(run, targets=targets, has_one_weight=has_one_weight)
        try:
            losses, hits = head(hidden)
        finally:
            head.forward = layer
        return losses, hits.bool()

    def _run_own_tokens(self, hidden: Tensor, targets: Tensor, has_one_weight: bool) -> Tensor:
        from dtrainer.parallel.tensor.vocabulary import VocabularyPart  # Importing `DTensor` takes a second.

        part = VocabularyPart(self.head)
        losses, hits = self._run(part.logits, part.take_input(hidden), targets, has_one_weight, part)
        return part.as_output(torch.stack([losses, hits.to(losses.dtype)]))

    def _run(
        self, layer: Any, hidden: Tensor, targets: Tensor, has_one_weight: bool, part: Any = None
    ) -> tuple[Tensor, Tensor]:
        def plainly(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return losses_and_hits(self.shape.finish(layer(hidden)), targets, part)[:2]

        if any(hasattr(each, "unshard") for each in list(self.head.modules())[1:]):
            return plainly(hidden, targets)  # FSDP gathers that part in each call, so all ranks must make one.
        weights = part.weights if part else _weights_of(self.head)
        trained = [each for each in weights if each.requires_grad and torch.is_grad_enabled()]
        size = self._chunk_size(hidden, has_trained_head=bool(trained))
        if trained and not has_one_weight:
            # The head's gradient depends on weights that are not known yet, so the logits must be made again.
            chunks = zip(hidden.split(size), targets.split(size), strict=True)
            losses, hits = zip(*(checkpoint(plainly, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
            return torch.cat(losses), torch.cat(hits)
        run_chunk = functools.partial(
            _compiled_run_chunk() if self.compiles else _run_chunk, shape=self.shape, part=part
        )
        needs_gradient = torch.is_grad_enabled() and (hidden.requires_grad or bool(trained))
        return _OnePass.apply(layer, run_chunk, size, needs_gradient, targets, hidden, *trained)

    def _chunk_size(self, hidden: Tensor, has_trained_head: bool) -> int:
        """Each chunk adds a whole gradient to the head's, so its logits should not be much smaller than the head."""
        if hidden.is_cpu:
            return max(_MIN_CHUNK_TOKENS, hidden.shape[1] // 2)
        logits = _LOGITS_IN_A_CHUNK_ON_GPU * (4 if has_trained_head and self.compiles else 1)
        rows = max(len(each) for each in self.head.parameters() if each.ndim)
        return max(_MIN_CHUNK_TOKENS, logits // rows // _MIN_CHUNK_TOKENS * _MIN_CHUNK_TOKENS)


def _weights_of(head: nn.Module) -> list[Tensor]:
    """peft's head for new tokens takes their rows from the embedding's adapter, which is none of its submodules."""
    tied = [adapter for each in head.modules() if (adapter := getattr(each, "tied_adapter", None)) is not None]
    return list(dict.fromkeys(each for module in (head, *tied) for each in module.parameters()))


class _OnePass(torch.autograd.Function):
    """Returns each token's loss and hit. If the head is trained, all losses must get the same gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Any,
        run_chunk: Any,
        size: int,
        needs_gradient: bool,
        targets: Tensor,
        hidden: Tensor,
        *trained: Tensor,
    ) -> tuple[Tensor, Tensor]:
        losses, hits, hidden_gradients = [], [], []
        totals: list[Tensor | None] = [None] * len(trained)
        for part, part_targets in zip(hidden.detach().split(size), targets.split(size), strict=True):
            with torch.set_grad_enabled(needs_gradient):
                outputs = layer(part.requires_grad_(needs_gradient))
            chunk_losses, chunk_hits, gradient = run_chunk(
                outputs.detach(), part_targets, needs_gradient=needs_gradient
            )
            losses.append(chunk_losses)
            hits.append(chunk_hits)
            if not needs_gradient:
                continue
            if trained:
                gradient.mul_((part_targets >= 0)[:, None])
            of_hidden, *of_trained = torch.autograd.grad(outputs, [part, *trained], gradient, allow_unused=True)
            hidden_gradients.append(of_hidden)
            totals = [_add(total, each) for total, each in zip(totals, of_trained, strict=True)]
            del outputs, gradient, of_trained
        if needs_gradient:
            ctx.gradients = torch.cat(hidden_gradients) * (targets >= 0)[:, None], totals
        all_hits = torch.cat(hits)
        ctx.mark_non_differentiable(all_hits)
        return torch.cat(losses), all_hits

    @staticmethod
    def backward(ctx: Any, weights: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        of_hidden, totals = ctx.gradients
        del ctx.gradients
        weight = weights[0] if len(weights) else 0.0
        of_trained = [None if total is None else total.mul_(weight) for total in totals]
        return None, None, None, None, None, of_hidden * weights[:, None], *of_trained


def _add(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    """The chunks add up in at least float32."""
    if total is None or gradient is None:
        return total if gradient is None else gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    return total.add_(gradient)
