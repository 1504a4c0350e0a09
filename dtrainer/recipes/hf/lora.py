"""Adds LoRA adapters to a causal language model with peft, opens saved ones, and merges them."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from dtrainer import _compat
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import loading, nf4, require, vocabulary

_STACKED_NAMES = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
_STACKED_NAMES |= {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}
"""For the name of an expert's layer on the Hub: the tensor in which transformers stacks that layer of all experts."""


@dataclass
class LoraSettings:
    """The options of `CausalLM` that begin with `lora_`."""

    rank: int | None
    alpha: float | None
    dropout: float
    targets: list[str] | None

    def __post_init__(self) -> None:
        loading.check_at_least(0, lora_rank=self.rank, lora_alpha=self.alpha, lora_dropout=self.dropout)

    def config_for(self, net: Any, idle_layers: Collection[str]) -> Any:
        """Return peft's configuration for a model that has no adapters yet."""
        if self.targets:
            layers = [name for name, _ in net.named_modules() if self._is_named(name)]
            stacks = [name for name in _stacked_experts(net) if self._is_named(name)]
        else:
            layers = default_layers(net, idle_layers)
            lost = _lost_on_loading(net, layers)
            layers = [name for name in layers if name not in lost]
            stacks = _stacked_experts(net)
        if not (layers or stacks):
            self.check_targets(net)
            raise UsageError("This model has no layer that LoRA is known to work on. Train all weights.")
        # peft has no dropout for stacked experts, and would refuse to open an adapter that asks for it.
        dropout = 0.0 if stacks else self.dropout
        return self._config(target_modules=layers, target_parameters=stacks or None, lora_dropout=dropout)

    def config_of_format_1(self) -> Any:
        return self._config(target_modules=self.targets or "all-linear", lora_dropout=self.dropout)

    def check_targets(self, net: Any) -> None:
        """Raise an error if a name in `targets` fits nothing in a model that has no adapters yet."""
        names = [*(name for name, _ in net.named_modules()), *_stacked_experts(net)]
        for target in self.targets or ():
            if not any(_matches(target, name) for name in names):
                known = {name.rpartition(".")[2] for name in (*default_layers(net, ()), *_stacked_experts(net))}
                raise UsageError(
                    f"lora_targets has {target!r}, and the model has no layer of that name. Its layers are "
                    f"{', '.join(sorted(known))}."
                )
        if lost := _lost_on_loading(net, list(filter(self._is_named, dict(net.named_modules())))):
            raise UsageError(f"peft could not load an adapter of {min(lost)} again. Leave it out of lora_targets.")

    def check_continues(self, saved: Any, name: str) -> None:
        """Raise an error if a setting contradicts the configuration of the adapter `name`."""
        for option, given, own in (("lora_rank", self.rank, saved.r), ("lora_alpha", self.alpha, saved.lora_alpha)):
            if given not in (None, own):
                raise UsageError(
                    f"{name} is an adapter with {option} {own}, and {option} is {given}. Leave {option} out to train "
                    "it further. For a new adapter on top of it, start from the result of dtrainer export --merge."
                )
        adapted = [*_as_names(saved.target_modules), *_as_names(saved.target_parameters)]
        given_targets = self.targets or adapted
        is_each_adapted = all(any(_matches(target, each) for each in adapted) for target in given_targets)
        if not is_each_adapted or (self.targets and not all(map(self._is_named, adapted))):
            raise UsageError(f"{name} is an adapter of other layers than lora_targets names. Leave lora_targets out.")

    def _is_named(self, name: str) -> bool:
        return any(_matches(target, name) for target in self.targets or ())

    def _config(self, **options: Any) -> Any:
        assert self.rank
        return _peft().LoraConfig(task_type="CAUSAL_LM", r=self.rank, lora_alpha=self.alpha or 2 * self.rank, **options)


def add_adapters(net: Any, config: Any, dropout: float) -> Any:
    """Return a peft model around `net`, in which only the adapters are trained."""
    config = copy.deepcopy(config)
    targets = copy.copy(config.target_modules)
    names_layers_beside_experts = bool(_stacked_experts(net)) and _are_layers(targets, net)
    try:
        adapted = _peft().get_peft_model(net, config)
    except ValueError as error:
        raise UsageError(f"LoRA cannot be added to these layers. Set other lora_targets. peft says: {error}") from None
    if names_layers_beside_experts:
        config.target_modules = targets  # peft has shortened the names, and would take those for the experts' too.
    _set_dropout(adapted, dropout)
    return adapted.train()


def add_tokens(adapted: Any, ids: Collection[int], rows: int, dropout: float) -> Any:
    """Return a peft model with the same adapters that has so many rows, and also trains those of these tokens."""
    if adapts_token_layers(adapted):
        raise UsageError(
            "The tokenizer has new tokens, whose rows cannot be trained beside an adapter on the embedding or the "
            "head. Leave those two out of lora_targets, or train all weights."
        )
    config = copy.deepcopy(adapted.active_peft_config)
    trained = {name: each for name, each in adapted.named_parameters() if each.requires_grad}
    trained = {name: each for name, each in trained.items() if "trainable_tokens" not in name}
    earlier_ids = trained_tokens(config)
    for layer in adapted.modules():
        if isinstance(layer, _peft().tuners.trainable_tokens.TrainableTokensLayer) and not layer.tied_adapter:
            with torch.no_grad():  # peft starts the new adapter's rows from those of the base.
                layer.weight[layer.token_indices["default"]] = layer.trainable_tokens_delta["default"].to(layer.weight)
    net = adapted.unload()
    known_rows = vocabulary.count_rows(net)
    vocabulary.add_rows(net, rows)

    names = {module: name for name, module in net.named_modules()}
    embedding, head = vocabulary.token_layers(net)
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    all_ids = sorted({*earlier_ids, *ids})
    config.trainable_token_indices = {names[layer]: all_ids for layer in layers}
    initialization = config.init_lora_weights
    config.init_lora_weights = True  # Some others, such as PiSSA, would change the base a second time.
    adapted = add_adapters(net, config, dropout)
    adapted.active_peft_config.init_lora_weights = initialization

    added = [position for position, number in enumerate(all_ids) if number >= known_rows]
    with torch.no_grad():
        for name, parameter in trained.items():
            adapted.get_parameter(name).copy_(parameter)
        for layer in layers if added else ():
            own_rows = net.get_submodule(names[layer]).token_adapter.trainable_tokens_delta["default"]
            own_rows[added] = vocabulary.mean_row(layer.weight, known_rows).to(own_rows)
    return adapted


def adapts_token_layers(adapted: Any) -> bool:
    """Return whether the embedding or the head has an adapter, or is trained in whole."""
    wrappers = (_peft().tuners.lora.LoraLayer, _peft().utils.ModulesToSaveWrapper)
    return any(isinstance(layer, wrappers) for layer in vocabulary.token_layers(adapted))


def trained_tokens(config: Any) -> set[int]:
    """Return the ids of the tokens whose rows an adapter has."""
    indices = getattr(config, "trainable_token_indices", None) or []
    return {number for each in indices.values() for number in each} if isinstance(indices, dict) else set(indices)


def find_adapter(name: str) -> Any:
    """Return peft's configuration if `name` is a saved adapter, and None if it is a whole model."""
    try:
        is_adapter = transformers.utils.find_adapter_config_file(name) is not None
    except OSError:  # Loading it as a model says what is wrong.
        return None
    if not is_adapter:
        return None
    config = _peft().PeftConfig.from_pretrained(name)
    if not isinstance(config, _peft().LoraConfig):
        raise UsageError(f"{name} is an adapter of the type {config.peft_type.value}; expected LoRA, or a whole model.")
    return config


def open_adapter(net: Any, name: str, config: Any, tokens: int, dropout: float) -> tuple[Any, bool]:
    """Put a saved adapter on its base, to train it further. Also return whether it brings the whole embedding.

    `tokens` is the size of the adapter's tokenizer. The base grows to that if the adapter has rows that it lacks.
    """
    weights = _peft().load_peft_weights(name, device="cpu")
    embedding_name = next(key for key, module in net.named_modules() if module is net.get_input_embeddings())
    keys = [
        f"base_model.model.{embedding_name}{inner}.weight" for inner in ("", ".base_layer", ".token_adapter.base_layer")
    ]
    embedding = next((weights[key] for key in keys if key in weights), None)
    if embedding is not None:
        vocabulary.add_rows(net, len(embedding))
    elif (rows := max(trained_tokens(config), default=0) + 1) > vocabulary.count_rows(net):
        vocabulary.add_rows(net, max(rows, tokens))
    with suppress(OSError):  # peft saves none, and would leave the base's in place.
        net.generation_config = transformers.GenerationConfig.from_pretrained(name)
    adapted = _peft().PeftModel.from_pretrained(net, name, is_trainable=True, torch_device="cpu")
    _set_dropout(adapted, dropout)
    return adapted.train(), embedding is not None


def add_empty_adapter(net: Any, settings: dict[str, Any]) -> Any:
    """Return a peft model of any kind, without values, from its configuration as a dict."""
    net.name_or_path = settings["base_model_name_or_path"] or ""
    return _peft().get_peft_model(net, _peft().get_peft_config(settings))


def round_base_to_bf16(adapted: Any) -> None:
    """Give the frozen weights the dtypes that `from_pretrained` gives them for bf16."""
    kept = _compat.float32_modules_of(adapted.get_base_model())
    for name, parameter in adapted.named_parameters():
        stays = parameter.requires_grad or any(re.search(pattern, name) for pattern in kept)
        if parameter.dtype == torch.float32 and not stays:
            parameter.data = parameter.data.bfloat16()


def merge(adapted: Any) -> Any:
    """Return the base with the adapters added to its weights. It is float32, since bf16 would round many away."""
    nf4.dequantize_layers(adapted)
    base = adapted.float().get_base_model()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in vocabulary.token_layers(base))
    if adapts_token_layers(adapted) and head.weight is embedding.weight:  # An adapter changes only one of the two.
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        base.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def _set_dropout(adapted: Any, dropout: float) -> None:
    for layer in adapted.modules():
        if dropout and isinstance(layer, _peft().tuners.lora.Linear):
            layer.lora_dropout["default"] = nn.Dropout(dropout)


def default_layers(net: Any, idle_layers: Collection[str]) -> list[str]:
    """Return the linear layers that text passes through, but for the head and those that cannot take an adapter."""
    modules = dict(net.named_modules())
    has_other_inputs = net.config.get_text_config() is not net.config
    for_text = set(net.get_decoder().modules() if has_other_inputs else net.modules()) - {net.get_output_embeddings()}

    def can_take_adapter(name: str) -> bool:
        parent_name, _, own_name = name.rpartition(".")
        parent = modules[parent_name]
        is_router = "router" in name.split(".") or (own_name == "gate" and hasattr(parent, "experts"))
        # On a GPU, Mamba's kernel takes the weight of this layer, and does not call it.
        is_inside_kernel = own_name == "out_proj" and hasattr(parent, "A_log") and hasattr(parent, "D")
        return not (is_router or is_inside_kernel or name in idle_layers)

    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D) and module in for_text]
    return list(filter(can_take_adapter, linear))


def _lost_on_loading(net: Any, layers: list[str]) -> set[str]:
    """peft renames an adapter's weights as transformers renames a model's, and in a few models that spoils a name."""
    try:
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
    except ImportError:  # Earlier releases rename nothing.
        return set()
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in layers}
    saved = {key: torch.empty(1, 1) for key in keys.values()}
    loaded = convert_peft_adapter_state_dict_for_transformers(net, _peft().LoraConfig(), saved)
    return {name for name, key in keys.items() if key not in loaded}


def _stacked_experts(net: Any) -> list[str]:
    """Return the names of the parameters that hold one matrix for each expert."""
    return [name for name, each in net.named_parameters() if each.ndim == 3 and name.split(".")[-2] == "experts"]


def _matches(target: str, name: str) -> bool:
    """As in peft, a target is the end of a name."""
    path, dot, last = target.rpartition(".")
    is_stack = name.split(".")[-2:-1] == ["experts"]
    forms = [target, path + dot + _STACKED_NAMES.get(last, last)] if is_stack else [target]
    return any(f".{name}".endswith(f".{form}") for form in forms)


def _are_layers(targets: str | Collection[str] | None, net: Any) -> bool:
    return set(_as_names(targets)) <= {name for name, _ in net.named_modules()}


def _as_names(targets: str | Collection[str] | None) -> list[str]:
    return [targets] if isinstance(targets, str) else list(targets or ())


def _peft() -> Any:
    require("peft")
    import peft

    return peft
