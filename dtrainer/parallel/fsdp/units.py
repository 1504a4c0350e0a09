"""Chooses FSDP's units: the modules that are gathered one at a time, and the dtype in which each is gathered.

The units are the blocks. Outside its unit, a weight is a float32 shard if it has a master. So with master weights, the
root keeps what transformers lists as a block but has only once: ViT reads the dtype of its embeddings from outside.
There are then two more kinds of unit:

- A generating transformers model's embedding and head, if they are not tied. They are its largest weights, and the
  root would keep both, and both gradients, during the whole pass. Other models' heads may read those weights directly.
- A layer that stays float32, such as BatchNorm, inside a unit that is gathered in half precision. A unit has one dtype.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dtrainer.errors import UsageError, listing
from dtrainer.parallel.blocks import Classes, find_blocks, has_forward, transformers_models
from dtrainer.parallel.master_weights import HALF_DTYPES, MasterWeights, find_places


@dataclass
class Unit:
    module: nn.Module
    half_dtype: torch.dtype | None = None
    """If it is given, the weights are gathered in this dtype, and their gradients are reduced in float32."""
    stays_gathered: bool = False
    """It is not freed between its forward and its backward pass, since it is tiny or runs last."""
    is_head: bool = False


def choose_units(root: nn.Module, model: nn.Module, wrap: Classes | None, masters: MasterWeights) -> list[Unit]:
    """Return the units in the order of `model.modules()`, and then the root."""
    dtypes = masters.dtypes_in_passes()
    working = {each for each, dtype in dtypes.items() if dtype != each.dtype}
    if masters.is_on:  # An evaluation makes no masters, but a later `fit` does.
        working |= {each for each in dtypes if each.requires_grad and each.dtype in HALF_DTYPES}

    units = {block: Unit(block) for block in find_blocks(model, "wrap", wrap)}
    if units and wrap is None and (masters.is_for_all or working):
        units = {block: units[block] for block in _repeated(model, list(units))}
        units |= {unit.module: unit for unit in _embeddings_and_heads(model, list(units))}
    for parameters in parameters_by_owner(root, list(units)).values():
        for layer in _layers_of_another_dtype(model, parameters, working, dtypes):
            units[layer] = Unit(layer, stays_gathered=True)

    ordered = [units[module] for module in model.modules() if module in units] + [Unit(root, stays_gathered=True)]
    by_owner = parameters_by_owner(root, list(units))
    for unit in ordered:
        found = {dtypes[parameter] for parameter in filter(_takes_units_dtype, by_owner[unit.module])}
        if masters.is_on and len(found) == 1 and found <= set(HALF_DTYPES):
            (unit.half_dtype,) = found
    return ordered


def parameters_by_owner(root: nn.Module, units: Sequence[nn.Module]) -> dict[nn.Module, list[Tensor]]:
    """Give each parameter to the innermost unit around it. The root gets scalars, and ties between two units."""
    by_owner: dict[nn.Module, list[Tensor]] = defaultdict(list)
    for parameter, owners in find_owners(root, units).items():
        by_owner[owners[0] if len(owners) == 1 and parameter.ndim else root].append(parameter)
    return by_owner


def find_owners(root: nn.Module, units: Sequence[nn.Module]) -> dict[Tensor, list[nn.Module]]:
    """Return, for each parameter, the innermost unit around each place where it is used, or else the root."""
    is_unit = set(units)

    def visit(module: nn.Module, owner: nn.Module) -> Iterator[tuple[Tensor, nn.Module]]:
        yield from ((parameter, owner) for parameter in module.parameters(recurse=False))
        for child in module.children():
            yield from visit(child, child if child in is_unit else owner)

    owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for parameter, owner in visit(root, root):
        if owner not in owners[parameter]:
            owners[parameter].append(owner)
    return owners


def _takes_units_dtype(parameter: Tensor) -> bool:
    """FSDP does not gather scalars, and gathers integers, such as a quantized weight's bytes, as they are."""
    return bool(parameter.ndim) and parameter.is_floating_point()


def _repeated(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Return the blocks that are in a list of layers, or have a class that another one has too."""
    listed = {item for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential) for item in each}
    counts = Counter(map(type, blocks))
    return [block for block in blocks if block in listed or counts[type(block)] > 1]


def _embeddings_and_heads(model: nn.Module, blocks: list[nn.Module]) -> Iterator[Unit]:
    places = find_places(model)
    in_blocks = {module for block in blocks for module in block.modules()}

    def can_be_unit(layer: nn.Module) -> bool:
        return layer not in in_blocks and all(len(places[parameter]) == 1 for parameter in layer.parameters())

    for each in transformers_models(model):
        head = each.get_output_embeddings()
        if each.can_generate() and isinstance(head, nn.Module) and can_be_unit(head):
            yield Unit(head, stays_gathered=True, is_head=True)
            if isinstance(embedding := each.get_input_embeddings(), nn.Module) and can_be_unit(embedding):
                yield Unit(embedding)


def _layers_of_another_dtype(
    model: nn.Module, parameters: list[Tensor], working: set[Tensor], dtypes: dict[Tensor, torch.dtype]
) -> list[nn.Module]:
    """Return the layers that must leave the unit with these parameters, for it to be gathered in half precision."""
    gathered = list(filter(_takes_units_dtype, parameters))
    half_dtype = next((dtypes[parameter] for parameter in gathered if parameter in working), None)
    others = {parameter for parameter in gathered if half_dtype and dtypes[parameter] != half_dtype}
    if not others:
        return []
    places = find_places(model)
    layers = []
    for name, parameter in model.named_parameters():
        if parameter not in others:
            continue
        (layer, _), *tied_places = places[parameter]
        has_one_dtype = {dtypes[each] for each in filter(_takes_units_dtype, layer.parameters())} == {dtypes[parameter]}
        if tied_places or not (has_one_dtype and has_forward(layer)):
            seen = listing(str(each) for each in (dtypes[parameter], half_dtype))
            raise UsageError(
                f"FSDP would gather {name} together with weights of another dtype ({seen}). Give them one dtype, "
                "move it into a layer of its own, or pass master_weights=False."
            )
        layers.append(layer)
    return layers
