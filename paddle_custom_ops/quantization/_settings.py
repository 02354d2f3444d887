"""What `save` stores of a model besides its tensors: its layers' settings, and its rank."""

from __future__ import annotations

import collections
import copy
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from .._paddle import memory
from ..formats.quantized_layer import QuantizedLayer
from ..moe import parallel
from ..moe.gated import GatedExperts
from ..moe.layer import MoELayer
from . import lora
from ._saved_folder import Rank, SavedModel
from .adapters import EXPERT_ADAPTERS, Adapter, ExpertsAdapter, LoRALinear, Options

_CHOICE_OPTIONS = ("normalize", "n_group", "topk_group", "group_score", "scale")
_n_saves: collections.Counter[tuple[Path, int, int]] = collections.Counter()


def settings_of(layer: nn.Layer) -> dict[str, Any]:
    """The settings that the tensors were trained for. Not the capacity, which serving changes."""
    if isinstance(layer, Adapter):
        return layer._options()._asdict()
    if isinstance(layer, GatedExperts):
        return {"activation": layer._activation}
    if isinstance(layer, MoELayer):
        options = dict(zip(_CHOICE_OPTIONS, layer._choice_options))
        return {"k": layer._k, "score": layer._score, **options}
    return {}


def stored_settings(layer: nn.Layer) -> dict[str, Any]:
    """Those, and what `load` gives a layer instead of checking it."""
    activations = layer.activations if isinstance(layer, QuantizedLayer) else None
    return settings_of(layer) | ({"activations": activations} if activations else {})


def activations_of(op: str, saved: SavedModel, layers: Mapping[str, nn.Layer]) -> dict[str, Any]:
    """The saved option of each quantized layer, by name. These layers can take it."""
    found = {name: saved.settings.get(name, {}).get("activations") for name in saved.layers}
    for name, activations in found.items():
        layers[name]._check_activations(f"{op}: {name!r} in {saved.path}", activations)
    return found


def check(op: str, saved: SavedModel, layers: Mapping[str, nn.Layer]) -> None:
    for name in saved.settings.keys() & layers.keys():
        for key, value in settings_of(layers[name]).items():
            if saved.settings[name].get(key) != value and key != "dropout":  # It may be tuned.
                raise ValueError(
                    f"{op}: model's layer {name!r} has {key}={value!r}, but the saved one had "
                    f"{key}={saved.settings[name].get(key)!r}. Build it with that."
                )


def missing_adapters(
    op: str, saved: SavedModel, layers: Mapping[str, nn.Layer]
) -> dict[str, Adapter]:
    """New adapters, by name, where the saved model had one. They wrap copies of linear layers."""
    roles = {name: role for role, name in EXPERT_ADAPTERS.items()}
    made: dict[tuple[int, str], Adapter] = {}
    found = {}
    for name, settings in saved.settings.items():
        holder, _, key = name.rpartition(".")
        role = roles.get(key, "") if name not in layers else ""
        layer = layers.get(holder if role else name) if name and "alpha" in settings else None
        if layer is None or isinstance(layer, Adapter):
            continue
        if all(map(memory.holds_data, layers[""].parameters())):
            # An optimizer or other code may hold it, and would know nothing of new parameters.
            raise ValueError(
                f"{op}: the saved layer {name!r} has an adapter. Build the model under LazyGuard, "
                f"or first call add_lora with {settings}."
            )
        try:
            options = Options.checked(
                op, settings["rank"], settings["alpha"], settings.get("dropout", 0)
            )
            if role:
                shape = lora.expert_shapes(layer)[role]
            else:
                (n_in, _), (_, n_out) = (saved.entries[f"{name}.lora_{x}"].shape for x in "AB")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{op}: {name!r} in {saved.path} is damaged ({error!r})") from None
        with paddle.LazyGuard():
            if role:
                adapter: Adapter = ExpertsAdapter(role, shape, options, layer.training)
            else:
                adapter = LoRALinear(copy.copy(layer), n_in, n_out, options)
        found[name] = made.setdefault((id(layer), role), adapter)
    return found | {
        name: made[id(own), ""] for name, own in layers.items() if (id(own), "") in made
    }


def rank_of(layers: Mapping[str, nn.Layer]) -> Rank:
    """From the groups over which the model's experts, matrices or stages are split."""
    splits: dict[object, tuple[int, int]] = {}
    moments = {}
    for layer in layers.values():
        group = vars(layer).get("model_parallel_group")  # That of Paddle's tensor-parallel layers.
        if isinstance(layer, MoELayer) and (group := layer._group):
            moments[group.id] = parallel.moment(group)
        if group is not None and group.nranks > 1:
            splits[tuple(group.ranks)] = group.rank, group.nranks
        if vars(layer).get("_num_stages", 1) > 1:  # Paddle's PipelineLayer.
            splits["stages"] = layer._stage_id, layer._num_stages
    number, count = 0, 1
    for rank, n_rank in splits.values():
        number, count = number * n_rank + rank, count * n_rank
    return Rank(number, count, " ".join(moments.values()))


def rank_for_saving(layers: Mapping[str, nn.Layer], folder: Path) -> Rank:
    """Its moment also tells apart saves with no exchange between them, of this run or another."""
    number, count, exchanges = rank_of(layers)
    _n_saves[folder, number, count] += 1
    run = zlib.crc32(os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").encode())  # Its ports vary.
    return Rank(number, count, f"{run:x} {_n_saves[folder, number, count]} {exchanges}")
