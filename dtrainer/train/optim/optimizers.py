"""A run's optimizers with their schedulers and the fp16 scaler, and how these are restored from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from dtrainer import _compat
from dtrainer.config import TrainerConfig
from dtrainer.devices import Number, to_number
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.module import Module
from dtrainer.parallel import Strategy, parameter_order
from dtrainer.state import TrainingState
from dtrainer.train.changes import Change, Notice
from dtrainer.train.optim.configured import (
    class_setting_name,
    describe,
    group_setting_name,
    parameters_of,
    split_and_check,
)
from dtrainer.train.optim.modes import OptimizerModes
from dtrainer.train.optim.schedulers import Schedulers
from dtrainer.train.step_method import require_method

_ONLY_FOR_SPEED = ("fused", "foreach", "capturable")


class Optimizers:
    """Calls `configure_optimizers`, and owns the result.

    `Optimizer.load_state_dict` overwrites settings such as the learning rate with the saved ones. Here a setting that
    the user has changed since the checkpoint keeps its new value, and the schedulers follow it.
    """

    def __init__(
        self,
        model: Module,
        strategy: Strategy,
        config: TrainerConfig,
        state: TrainingState,
        total_steps: int | None,
        world: World,
        steps_schedulers: bool,
    ) -> None:
        self.all, schedules = split_and_check(require_method(model, "configure_optimizers")(), model)
        if not steps_schedulers:
            schedules = []
        for optimizer in self.all:
            strategy.check_optimizer(optimizer)
        self._by_name = parameter_order.parameters_by_name(model)
        self._use_order(world.broadcast(self._group_names()), "on rank 0")
        self.schedulers = Schedulers(schedules, state, world.heartbeat)
        self.modes = OptimizerModes(self.all)
        self.scaler = torch.amp.GradScaler(world.device.type) if config.precision == "fp16" else None
        self.changes: list[Notice] = []
        """After a resume: notices of the settings that differ from the checkpoint's."""
        self._strategy, self._config, self._state, self._total_steps = strategy, config, state, total_steps
        self._last_rates = {optimizer: _learning_rates(optimizer) for optimizer in self.all}
        # How things were configured, before any step or callback changed them.
        self._configured = dict(describe(self.all, schedules))
        self._parameters = list(model.parameters())
        self._configured_trainable = [parameter.requires_grad for parameter in self._parameters]
        self._configured_group_counts = [len(optimizer.param_groups) for optimizer in self.all]

    def _group_names(self) -> list[parameter_order.GroupNames]:
        return [parameter_order.names_in(optimizer, self._by_name) for optimizer in self.all]

    def _use_order(self, wanted: list[parameter_order.GroupNames], where: str) -> None:
        wanted_sizes = [list(map(len, groups)) for groups in wanted]
        if wanted_sizes != (sizes := _group_sizes(self.all)):
            raise UsageError(f"The optimizers' groups have {wanted_sizes} parameters {where}, and {sizes} here.")
        if parameter_order.knows_all(wanted, self._by_name):
            for optimizer, groups in zip(self.all, wanted, strict=True):
                parameter_order.reorder(optimizer, groups, self._by_name, where)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, unless: torch.Tensor | None) -> None:
        """`unless` is a boolean. Reading it waits for the GPU, which a fused optimizer can do without."""
        self._last_rates[optimizer] = _learning_rates(optimizer)
        arguments = () if closure is None else (closure,)
        if unless is not None and _compat.can_skip_on_device(optimizer):
            _compat.step_unless(optimizer, unless, *arguments)
        elif unless is None or not unless:
            optimizer.step(*arguments)

    def learning_rates(self) -> dict[str, float]:
        """Return the rate that each optimizer's first group used in its last step, as "lr", "lr/1" and so on."""
        return {
            f"lr/{index}" if index else "lr": float(rates[0]) for index, rates in enumerate(self._last_rates.values())
        }

    def group_learning_rates(self) -> dict[str, float]:
        """Return each group's rate too, as "lr/0/1", for the optimizers that have several groups."""
        by_optimizer = enumerate(self._last_rates.values())
        return {
            f"lr/{index}/{group}": float(rate)
            for index, rates in by_optimizer
            if len(rates) > 1
            for group, rate in enumerate(rates)
        }

    def state_dict(self) -> dict[str, Any]:
        positions = {parameter: position for position, parameter in enumerate(self._parameters)}
        if any(parameter not in positions for parameter in parameters_of(*self.all)):
            raise UsageError(
                "An optimizer has a parameter that the module did not have when fit began, so it is not synchronised "
                "between the ranks and cannot be resumed. Make it in __init__, and freeze it until it is needed."
            )
        names = {id(parameter): name for name, parameter in self._by_name.items()}
        state: dict[str, Any] = {
            "parameter_names": [names[id(parameter)] for parameter in self._parameters],
            "group_names": self._group_names(),
            "optimizers": [self._strategy.optimizer_state_dict(optimizer) for optimizer in self.all],
            "schedulers": self.schedulers.state_dict(),
            "total_steps": self._total_steps,
            "configured": self._configured,
            "rates": list(self.learning_rates().values()),
            "later_group_rates": [list(map(float, rates[1:])) for rates in self._last_rates.values()],
            "scaler": self.scaler.state_dict() if self.scaler else None,
            # What callbacks have changed since `configure_optimizers`, as when they unfreeze a model in stages.
            "trainable": {
                position: parameter.requires_grad
                for parameter, position in positions.items()
                if parameter.requires_grad != self._configured_trainable[position]
            },
            "added_groups": [
                [[positions[parameter] for parameter in group["params"]] for group in optimizer.param_groups[count:]]
                for optimizer, count in zip(self.all, self._configured_group_counts, strict=True)
            ],
        }
        if self.modes.training_weights:
            state["training_weights"] = self.modes.training_weights
        return state

    def load_targets(self, state: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Allocate the saved state where the parameters are, so that the CPU never has all of it."""
        strategy = self._strategy
        found: list[tuple[Any, Any]] = []
        if strategy.is_sharded:
            found += zip(state.get("training_weights", []), self._saved_order(state, None), strict=False)
        for index, (optimizer, saved) in enumerate(zip(self.all, state["optimizers"], strict=False)):
            # Loading code of an optimizer's own may want its state elsewhere, but sharded state must be sharded.
            if strategy.is_sharded or type(optimizer).load_state_dict is Optimizer.load_state_dict:
                ids = [each for group in saved["param_groups"] for each in group["params"]]
                by_id = dict(zip(ids, self._saved_order(state, index), strict=False))
                found += [
                    (value, by_id.get(saved_id))
                    for saved_id, of_parameter in saved["state"].items()
                    if isinstance(of_parameter, dict)
                    for key, value in of_parameter.items()
                    if isinstance(value, torch.Tensor) and key != "step"
                ]
        shapes = {parameter.shape for parameter in self._parameters}
        return [
            (value, strategy.empty_like_parameter(value, parameter))
            for value, parameter in found
            if (value.shape in shapes if strategy.is_sharded else value.is_meta)
        ]

    def _saved_order(self, state: dict[str, Any], index: int | None) -> list[torch.Tensor | None]:
        """Return the parameters of one optimizer, or with None of all, in the order in which they were saved."""
        names = state.get("group_names") or self._group_names()
        chosen = names if index is None else names[index : index + 1]
        in_order = [name for groups in chosen for group in groups for name in group]
        return [self._by_name.get(name) for name in (dict.fromkeys(in_order) if index is None else in_order)]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changed = {
            name: (state["configured"][name], value)
            for name, value in self._configured.items()
            if state["configured"].get(name, value) != value
        }
        self._repeat_unfreezing(state)
        self._check_same_optimizers(state["optimizers"], changed)
        if "group_names" in state:
            self._use_order(state["group_names"], "in the checkpoint")

        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        rates = zip(self.all, state["rates"], state.get("later_group_rates", [[]] * len(self.all)), strict=True)
        self._last_rates = {optimizer: [first, *later] for optimizer, first, later in rates}

        # A run that has no steps left is loaded as it was saved, unless its schedulers cannot take the saved states.
        has_steps_left = not (self._state.finished or self._config.limit_reached(self._state))
        has_new_settings = bool(changed) or state["total_steps"] != self._total_steps
        if self.schedulers.kinds() != state["schedulers"]["kinds"] or (has_steps_left and has_new_settings):
            self._load_with_new_settings(state, changed)
        else:
            self._load_as_saved(state)
        if self._state.finished:
            self.changes = _change_notices(changed)
        else:
            self.modes.resume_training(state.get("training_weights", []))

    def _load_as_saved(self, state: Mapping[str, Any]) -> None:
        for index, saved in enumerate(state["optimizers"]):
            self._load_optimizer(index, saved, changed={}, resets_rates=False)
        self.schedulers.load_state_dict(state["schedulers"])

    def _load_with_new_settings(self, state: Mapping[str, Any], changed: Mapping[str, tuple[str, str]]) -> None:
        # Schedulers are replayed from their first step, so the saved, already scheduled rates must not be used.
        has_schedulers, had_schedulers = bool(self.schedulers.kinds()), bool(state["schedulers"]["kinds"])
        for index, saved in enumerate(state["optimizers"]):
            self._load_optimizer(index, saved, changed, resets_rates=has_schedulers or had_schedulers)
        self.schedulers.replay(state["schedulers"])
        self.changes = _change_notices(changed)
        if has_schedulers:
            self.changes.append(f"The new learning rate schedule was advanced to step {self._state.step}.")

    def _load_optimizer(
        self, index: int, saved: dict[str, Any], changed: Mapping[str, Any], resets_rates: bool
    ) -> None:
        """Load the saved state, and then put back the configured value of each setting that is to be used."""
        optimizer = self.all[index]
        configured = [dict(group) for group in optimizer.param_groups[: self._configured_group_counts[index]]]
        self._strategy.load_optimizer_state_dict(optimizer, saved)
        for group_index, settings in enumerate(configured):
            group = optimizer.param_groups[group_index]
            # Not all keys, since some optimizers keep running state in their groups.
            for key, value in settings.items():
                is_changed = group_setting_name(index, group_index, key) in changed
                if is_changed or (resets_rates and key.endswith("lr")) or key not in group:
                    group[key] = value
            if any(group_setting_name(index, group_index, key) in changed for key in ("fused", "capturable")):
                _move_step_counts(optimizer, group)

    def _repeat_unfreezing(self, state: Mapping[str, Any]) -> None:
        """Redo what callbacks did to `requires_grad` and to the parameter groups before the checkpoint."""
        found = [self._by_name.get(name) for name in state.get("parameter_names", ())]
        as_saved = [each for each in found if each is not None]
        if not found or len(as_saved) < len(found):
            as_saved = list(self._parameters)
        for position, is_trainable in state["trainable"].items():
            as_saved[position].requires_grad_(is_trainable)
        for optimizer, groups in zip(self.all, state["added_groups"], strict=False):
            present = set(parameters_of(optimizer))
            for positions in groups:
                parameters = [as_saved[position] for position in positions]
                if present.isdisjoint(parameters):
                    optimizer.add_param_group({"params": parameters})

    def _check_same_optimizers(self, saved: list[dict[str, Any]], changed: Mapping[str, tuple[str, str]]) -> None:
        classes = [name for name in map(class_setting_name, range(len(self.all))) if name in changed]
        problems = [f"{name} was {changed[name][0]} and is now {changed[name][1]}" for name in classes]
        saved_sizes = [[len(group["params"]) for group in state["param_groups"]] for state in saved]
        sizes = _group_sizes(self.all)
        if saved_sizes != sizes:
            problems.append(f"their groups had {saved_sizes} parameters and now have {sizes}")
        if problems:
            raise UsageError(
                f"The checkpoint's optimizers are not those of configure_optimizers: {listing(problems)}. Configure "
                "them as before, or load only the checkpoint's weights and train in a new run_dir."
            )


def _group_sizes(optimizers: list[Optimizer]) -> list[list[int]]:
    return [[len(group["params"]) for group in optimizer.param_groups] for optimizer in optimizers]


def _move_step_counts(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    """PyTorch keeps each `step` on the CPU, except with these options. It loads it where the saved options want it."""
    is_on_device = group.get("fused") or group.get("capturable")
    for parameter in group["params"]:
        state = optimizer.state.get(parameter, {})
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].to(parameter.device, torch.float32) if is_on_device else state["step"].cpu()


def _change_notices(changed: Mapping[str, tuple[str, str]]) -> list[Notice]:
    """A scheduler's copies of the optimizer's rates are left out. They would only repeat the notice about those."""
    return [
        Change(name, *changed[name], affects_weights=not name.endswith(_ONLY_FOR_SPEED), is_derived=True)
        for name in changed
        if not name.endswith(_compat.SCHEDULER_RATE_KEYS)
    ]


def _learning_rates(optimizer: Optimizer) -> list[Number]:
    return [
        to_number(rate) if isinstance(rate := group.get("lr"), torch.Tensor) else rate or 0.0
        for group in optimizer.param_groups
    ]
