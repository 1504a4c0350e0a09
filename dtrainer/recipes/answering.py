"""The work of `dtrainer generate`: answers from a run's weights, or from a saved model."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtrainer.errors import UsageError
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.export import Export, check_is_causal_lm
from dtrainer.recipes.hf import generation, loading, nets, vocabulary

import transformers  # isort: skip  # After the recipe's own imports, which say how to install it.


class Answering:
    """A model on a GPU, if there is one. A chat model remembers the conversation."""

    def __init__(self, net: Any, prompting: generation.Prompting) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if self._device.type == "cuda" and torch.cuda.is_bf16_supported():
            for parameter in filter(Tensor.is_floating_point, net.parameters()):
                parameter.data = parameter.data.bfloat16()
        self._net = net.to(self._device).eval()
        self._prompting = prompting
        self._messages: list[dict[str, str]] = []
        self._tools: Any = None

    @classmethod
    def from_checkpoint(cls, checkpoint: str, state: Mapping[str, Any]) -> Answering:
        """`state` is that of the checkpoint's `SavePretrained`."""
        transformers.logging.disable_progress_bar()
        with tempfile.TemporaryDirectory() as folder:
            net = Export(checkpoint, state, ema=None).load(Path(folder))
            prompting = generation.Prompting.for_tokenizer(loading.find_tokenizer(folder))
        if arguments := state.get("transformers_model", {}).get("template_arguments"):
            prompting.template_arguments = json.loads(arguments)
        return cls(net, prompting)

    @classmethod
    def from_folder(cls, folder: Path) -> Answering:
        transformers.logging.disable_progress_bar()
        if (folder / transformers.CONFIG_NAME).exists():
            for class_name in loading.from_pretrained(transformers.AutoConfig, str(folder)).architectures or ():
                check_is_causal_lm(class_name, str(folder))
        model = CausalLM(str(folder))
        return cls(model.net, model.prompting)

    @property
    def is_chat(self) -> bool:
        return self._prompting.template_arguments is not None and self._prompting.tokenizer.chat_template is not None

    def set_system_prompt(self, text: str) -> None:
        if not self.is_chat:
            raise UsageError("This model continues plain text, and has no system prompt. Leave --system out.")
        self._messages = [{"role": "system", "content": text}]

    def set_tools(self, tools: Any) -> None:
        """`tools` is what a record of `ChatData` has under that key."""
        if not self.is_chat:
            raise UsageError("This model continues plain text, and has no tools. Leave --tools out.")
        self._tools = tools

    def answer(self, text: str, write: Callable[[str], None], max_new_tokens: int, temperature: float) -> None:
        """Give `write` the answer's parts as they are generated."""
        messages = [*self._messages, {"role": "user", "content": text}]
        ids = self._prompting.encode_prompt({"prompt": messages, "tools": self._tools} if self.is_chat else text)
        tokenizer = self._prompting.tokenizer
        sampling = {"temperature": temperature} if temperature else {}
        answers = generation.answer(
            self._net,
            tokenizer,
            [ids],
            self._device,
            max_new_tokens=max_new_tokens,
            do_sample=bool(temperature),
            num_beams=1,
            streamer=_Streamer(tokenizer, vocabulary.stop_ids_of(nets.base_of(self._net)), write),
            **sampling,
        )
        self._messages = [*messages, {"role": "assistant", "content": answers.texts[0]}]


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, stop_ids: list[int], write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._stop_ids = stop_ids
        self._write = write

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self._stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)
