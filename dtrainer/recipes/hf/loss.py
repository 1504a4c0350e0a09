"""A causal language model's loss on a batch: the model's own, or the same value by a faster way."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrainer.errors import UsageError
from dtrainer.recipes.head_loss import HeadLoss, HeadShape, losses_and_hits
from dtrainer.recipes.hf import IGNORE_INDEX, flat_batches, nets
from dtrainer.recipes.hf.flat_attention import FlatAttention
from dtrainer.recipes.hf.flat_batches import Share, is_token, next_tokens

_NOT_INPUTS = ("labels", "shift_labels", "loss_positions", "lengths", "conversations", "samples", "label_counts")


class Losses(NamedTuple):
    """Means over the batch's tokens that have a loss."""

    loss: Tensor
    """With the model's auxiliary terms."""
    cross_entropy: Tensor
    accuracy: Tensor
    tokens: Tensor
    """The number of those tokens."""


class Scores(NamedTuple):
    """Sums over each conversation's tokens that have a loss."""

    log_probabilities: Tensor
    """In float64, since a preference is a small difference of such large sums."""
    hits: Tensor
    auxiliary_loss: Tensor | None
    """The whole batch's load-balancing loss."""


def has_auxiliary_loss(config: Any) -> bool:
    """Return whether this configuration has the model add a term to the cross-entropy."""
    config = config.get_text_config()
    return bool(getattr(config, "output_router_logits", False) or getattr(config, "z_loss_coefficient", 0))


def needs_all_logits(net: Any) -> bool:
    return bool(getattr(net.config, "z_loss_coefficient", 0)) or nets.learns_prompt(net)


@dataclass(frozen=True, kw_only=True)
class LossPath:
    """One way to compute the loss. The defaults run the model as it is, with all of its logits.

    Args:
        auxiliary: If the model adds terms of its own: the arguments that ask it for them.
        masks_padding: Keep the padding out of those terms.
        head: Make the logits with `HeadLoss`.
        compiles: Compile a part of that.
        attention: Take flat batches too.
        uses_kernel: Those are made for the GPU's kernel.
        context_ranks: `world.context`, if those ranks each run a share of a flat batch's tokens.
    """

    auxiliary: dict[str, Any] | None = None
    masks_padding: bool = True
    head: HeadShape | None = None
    compiles: bool = False
    attention: FlatAttention | None = None
    uses_kernel: bool = False
    context_ranks: Any = None

    @property
    def share(self) -> Share:
        return Share(self.context_ranks.rank, self.context_ranks.size) if self.context_ranks else Share()

    def prepare(self, batch: Any) -> Any:
        """On the host: turn a padded or packed batch into one row, if this path takes that."""
        if self.context_ranks and "conversations" not in batch:
            batch = flat_batches.moved(batch, torch.device("cpu"))
            if not flat_batches.can_be_flattened(batch):
                raise UsageError(
                    f"context_parallel cannot split a batch with the keys {', '.join(batch)}. Give it input_ids and "
                    "labels that are padded on the right, with either attention_mask or position_ids."
                )
        elif not (self.attention and flat_batches.gains_from_flattening(batch)):
            return batch
        return flat_batches.flatten(batch, self.uses_kernel, share=self.share)

    def __call__(self, net: Any, batch: Mapping[str, Any]) -> Losses:
        if self.head is None:
            return self._with_all_logits(net, batch)
        hidden, targets, auxiliary_loss = self._before_head(net, batch)
        total, hits = self._head_loss(net).total(hidden, targets)
        total, hits, tokens = self._add_up_shares(batch, total, hits, (targets != IGNORE_INDEX).sum())
        cross_entropy = total / tokens
        loss = cross_entropy if auxiliary_loss is None else cross_entropy + auxiliary_loss
        self._keep_attention_for_backward(loss, batch)
        return Losses(loss, cross_entropy, hits / tokens, tokens)

    def score(self, net: Any, batch: Mapping[str, Any]) -> Scores:
        """The batch's `label_counts` say how many of its tokens with a loss belong to each conversation."""
        if self.head is None:
            output, logits, targets = self._all_logits(net, batch)
            losses, hits, _ = losses_and_hits(HeadShape().finish(logits), targets)
            auxiliary_loss = _balancing_loss(net, output)
        else:
            hidden, targets, auxiliary_loss = self._before_head(net, batch)
            losses, hits = self._head_loss(net).by_token(hidden, targets)
            self._keep_attention_for_backward(losses, batch)
        # A token without a loss adds 0 to the conversation before it.
        numbers = (targets != IGNORE_INDEX).cumsum(0)
        if self._is_split(batch):
            in_shares = (next_tokens(batch) != IGNORE_INDEX).view(self.share.parts, -1)
            numbers = numbers + in_shares[: self.share.number].sum()
        owners = torch.searchsorted(batch["label_counts"].cumsum(0), numbers)
        zeros = torch.zeros_like(batch["label_counts"], dtype=torch.float64)
        sums = zeros.index_add(0, owners, -losses.double()), zeros.index_add(0, owners, hits.double())
        log_probabilities, hits = self._add_up_shares(batch, *sums)
        return Scores(log_probabilities, hits, auxiliary_loss)

    def hidden_states(self, net: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Return the last hidden state of every position in this rank's share, and the load-balancing loss."""
        with ExitStack() as stack:
            if self.attention and "conversations" in batch:
                stack.enter_context(self.attention.in_use())
            if self._is_split(batch):
                stack.enter_context(self.context_ranks.own_random_numbers())
                base_model = nets.base_of(net).base_model
                stack.enter_context(base_model.register_forward_pre_hook(self._take_share, with_kwargs=True))
                stack.enter_context(base_model.register_forward_hook(self._join_router_logits))
            return self._run_blocks(nets.base_of(net), batch)

    def _is_split(self, batch: Mapping[str, Any]) -> bool:
        return self.context_ranks is not None and "conversations" in batch

    def _take_share(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        own = {name: self.share.of(keywords[name]) for name in ("input_ids", "position_ids")}
        return arguments, keywords | own | {"context_ranks": self.context_ranks}

    def _join_router_logits(self, module: nn.Module, arguments: Any, output: Any) -> None:
        """The load-balancing loss is a product of means over all tokens."""
        if logits := getattr(output, "router_logits", None):
            output.router_logits = tuple(self.context_ranks.stack(each).flatten(0, 1) for each in logits)

    def _add_up_shares(self, batch: Mapping[str, Any], *values: Tensor) -> list[Tensor]:
        if not self._is_split(batch):
            return list(values)
        totals = self.context_ranks.stack(torch.stack([each.double() for each in values])).sum(0)
        return [total.to(each.dtype) for total, each in zip(totals, values, strict=True)]

    def _head_loss(self, net: Any) -> HeadLoss:
        assert self.head
        return HeadLoss(nets.base_of(net).get_output_embeddings(), self.head, self.compiles)

    def _before_head(self, net: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the hidden states that the head needs, their targets, and the load-balancing loss."""
        hidden, auxiliary_loss = self.hidden_states(net, batch)
        hidden = hidden.flatten(0, 1)
        targets = (self.share.of(next_tokens(batch)) if self._is_split(batch) else next_tokens(batch)).flatten()
        if "loss_positions" in batch:
            hidden = hidden.index_select(0, batch["loss_positions"])
            targets = targets[batch["loss_positions"]]
        return hidden, targets, auxiliary_loss

    def _keep_attention_for_backward(self, result: Tensor, batch: Mapping[str, Any]) -> None:
        if self.attention and "conversations" in batch:
            self.attention.use_in_backward(result)

    def _run_blocks(self, net: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Also return the load-balancing loss, for which the whole model must run. It then makes one token's logits."""
        if self.auxiliary is None:
            return net.base_model(**_inputs(batch), use_cache=False).last_hidden_state, None
        outputs: list[Any] = []
        with net.base_model.register_forward_hook(lambda module, arguments, output: outputs.append(output)):
            output = self._run_with_auxiliary_terms(net, batch, logits_to_keep=1)
        return outputs[0].last_hidden_state, _balancing_loss(net, output)

    def _all_logits(self, net: Any, batch: Mapping[str, Any]) -> tuple[Any, Tensor, Tensor]:
        """Return the model's output, and each token's logits and target."""
        if self.auxiliary is None:
            output = net(**_inputs(batch), use_cache=False)
        else:
            labels = {name: batch[name] for name in ("labels", "shift_labels") if name in batch}
            output = self._run_with_auxiliary_terms(
                net if nets.learns_prompt(net) else nets.base_of(net), batch, **labels
            )
        targets = next_tokens(batch)
        logits = output.logits[:, -targets.shape[1] :]  # A learned prompt comes before the batch's tokens.
        return output, logits.flatten(0, 1), targets.flatten()

    def _with_all_logits(self, net: Any, batch: Mapping[str, Any]) -> Losses:
        output, logits, targets = self._all_logits(net, batch)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.auxiliary is None):
            losses, hits, _ = losses_and_hits(HeadShape().finish(logits), targets)
        tokens = (targets != IGNORE_INDEX).sum()
        cross_entropy = losses.sum() / tokens
        return Losses(
            cross_entropy if self.auxiliary is None else output.loss, cross_entropy, hits.sum() / tokens, tokens
        )

    def _run_with_auxiliary_terms(self, net: Any, batch: Mapping[str, Any], **more: Any) -> Any:
        """The model applies its attention mask to the load-balancing loss too."""
        inputs = _inputs(batch) | (self.auxiliary or {}) | more
        with ExitStack() as stack:
            if self.masks_padding and "lengths" in batch:
                inputs["attention_mask"] = is_token(batch).long()
                # Layers that get a mask are slower, and no longer keep packed conversations apart. Only a z-loss needs
                # them to have it, since that one also counts the padding's logits.
                if "position_ids" in batch or not getattr(net.config, "z_loss_coefficient", 0):
                    stack.enter_context(net.base_model.register_forward_pre_hook(_drop_mask, with_kwargs=True))
            return net(**inputs, use_cache=False)


def _balancing_loss(net: Any, output: Any) -> Tensor | None:
    if not isinstance(getattr(output, "aux_loss", None), Tensor):  # Some models balance their experts without a loss.
        return None
    return net.config.get_text_config().router_aux_loss_coef * output.aux_loss


def _drop_mask(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, keywords | {"attention_mask": None}


def _inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in _NOT_INPUTS} | batch.get("conversations", {})
