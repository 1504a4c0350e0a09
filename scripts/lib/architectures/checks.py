"""Trains one family's tiny model with the `causal_lm` recipe, and compares the run with transformers and peft."""

import json
from pathlib import Path

import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

import dtrainer as dt
from architectures import tiny
from dtrainer.errors import UsageError
from dtrainer.recipes.causal_lm import CausalLM, ChatData

MODES = ("whole", "LoRA", "packed")
TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-5
"""Both are relative, in float32. The second is for the families that take flat batches."""

_PAIRS = [("hi", "yo"), ("tell me more", "no"), ("2+2", "it is four")]
_PACKED_LENGTH = 32
"""Two conversations share a sequence, and the third has one with padding."""
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


class Mismatch(AssertionError):
    """The recipe's result is not the model's own."""


class Family:
    """A tiny model in a folder, with a tokenizer and a few conversations."""

    def __init__(self, name: str, folder: Path) -> None:
        self._folder = folder
        self.is_flat = False
        """Whether the last check's batch became one row without padding."""
        self._base = str(folder / "base")
        self._tokenizer = _byte_tokenizer()
        tiny.save(name, self._base)
        self._tokenizer.save_pretrained(folder / "tokenizer")
        records = (json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in _PAIRS)
        (folder / "chat.jsonl").write_text("\n".join(records))

    def check(self, mode: str) -> str | None:
        """Train for one step. Return None if all results are right, or the message with which the recipe refuses."""
        run_dir = self._folder / mode
        gradients = _CheckGradients()
        try:
            trainer = self._train(mode, run_dir, gradients)
        except UsageError as error:
            return str(error)

        before = _load(self._base)
        loss = self._cross_entropy(before) + self._auxiliary(before)
        _compare("train_loss", trainer.metrics["train_loss"], loss.item())
        self.is_flat = "conversations" in trainer.model.before_transfer(self._batch(_PAIRS))
        if self.is_flat and mode != "LoRA":
            loss.backward()
            _compare_gradients(gradients.by_name, before)
        saved = run_dir / "pretrained"
        after = peft.PeftModel.from_pretrained(before, saved) if mode == "LoRA" else type(before).from_pretrained(saved)
        cross_entropy = self._cross_entropy(after).item()
        _compare("log(val_perplexity)", torch.tensor(trainer.metrics["val_perplexity"]).log().item(), cross_entropy)
        _compare("val_loss", trainer.metrics["val_loss"], cross_entropy + self._auxiliary(after).item())
        if trainer.metrics["val_loss"] == trainer.metrics["train_loss"]:
            raise Mismatch("the step changed nothing")
        return None

    def _train(self, mode: str, run_dir: Path, callback: dt.Callback) -> dt.Trainer:
        tokenizer = str(self._folder / "tokenizer")
        chats = str(self._folder / "chat.jsonl")
        rank = 2 if mode == "LoRA" else None
        torch.manual_seed(0)
        model = CausalLM(self._base, lr=1e-2, schedule="constant", tokenizer=tokenizer, lora_rank=rank)
        options = {"max_length": _PACKED_LENGTH, "packing": mode == "packed", "cache_dir": self._folder / "cache"}
        data = ChatData(tokenizer, chats, chats, batch_size=len(_PAIRS), **options)
        settings = {"device": "cpu", "progress": False, "num_sanity_val_steps": 0, "callbacks": [callback]}
        trainer = dt.Trainer(run_dir, max_epochs=1, **settings)
        trainer.fit(model, datamodule=data)
        return trainer

    def _batch(self, pairs: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
        columns: dict[str, list[list[int]]] = {"input_ids": [], "attention_mask": [], "labels": []}
        for prompt, answer in pairs:
            prompt_ids = self._tokenizer.encode(f"u:{prompt}</s>a:")
            answer_ids = self._tokenizer.encode(f"{answer}</s>")
            columns["input_ids"].append(prompt_ids + answer_ids)
            columns["attention_mask"].append([1] * len(prompt_ids + answer_ids))
            columns["labels"].append([-100] * len(prompt_ids) + answer_ids)
        return {
            name: pad_sequence(list(map(torch.tensor, rows)), True, -100 if name == "labels" else 0)
            for name, rows in columns.items()
        }

    def _cross_entropy(self, net: torch.nn.Module) -> torch.Tensor:
        """Return the mean over the answers' tokens, with each conversation run alone."""
        logits = []
        labels = []
        for pair in _PAIRS:
            batch = self._batch([pair])
            logits.append(net(input_ids=batch["input_ids"], use_cache=False).logits[0, :-1])
            labels.append(batch["labels"][0, 1:])
        return F.cross_entropy(torch.cat(logits), torch.cat(labels))

    def _auxiliary(self, net: torch.nn.Module) -> torch.Tensor:
        """Return what the model's own loss on the masked batch has besides the cross-entropy."""
        if net.config.model_type == "git":  # Its own loss needs an image.
            return torch.zeros(())
        batch = self._batch(_PAIRS)
        output = net(**batch, use_cache=False)
        logits = output.logits.transpose(1, 2)
        if torch.isclose(output.loss, F.cross_entropy(logits, batch["labels"])):
            return torch.zeros(())  # Like BART's decoder, it expects labels that have been shifted.
        return output.loss - F.cross_entropy(logits[:, :, :-1], batch["labels"][:, 1:])


class _CheckGradients(dt.Callback):
    """DDP fails if a weight gets no gradient, unless the module has said that this may happen."""

    def on_before_update(self, trainer: dt.Trainer) -> None:
        parameters = trainer.model.named_parameters()
        unused = [name for name, each in parameters if each.requires_grad and each.grad is None]
        if unused and not trainer.model.may_skip_parameters:
            raise Mismatch(f"{unused[0]} has no gradient, which DDP would not expect")
        self.by_name = {
            name: each.grad.clone() for name, each in trainer.model.net.named_parameters() if each.grad is not None
        }


def _compare_gradients(found: dict[str, torch.Tensor], net: torch.nn.Module) -> None:
    expected = {name: each.grad for name, each in net.named_parameters() if each.grad is not None}
    difference = torch.nn.utils.get_total_norm([found.get(name, 0) - each for name, each in expected.items()])
    relative = float(difference / torch.nn.utils.get_total_norm(expected.values()))
    if not relative <= GRADIENT_TOLERANCE:
        raise Mismatch(f"the gradient differs by {relative:.1e}")


def _compare(what: str, found: float, expected: float) -> None:
    if not abs(found - expected) <= TOLERANCE * abs(expected):
        raise Mismatch(f"{what} is {found:.6f}; expected {expected:.6f}")


def _load(folder: str | Path) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    special = ["<pad>", "<s>", "</s>"]
    tokens = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **roles)
