"""Applies `hf_overrides` to a config.json's contents. Each takes effect, or is refused."""

import difflib
from collections.abc import Mapping
from typing import Any

from corellm._options import check_value
from corellm.errors import UnknownArgumentError

Settings = Mapping[str, Any]

_ROTARY = "rope_theta", "rope_scaling", "rope_parameters"
# These say which part of a head turns and how fast, so a new scaling leaves them as they are.
_NOT_SCALING = "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"
_OF_THE_DECODER = (
    *_ROTARY,
    *("partial_rotary_factor", "head_dim", "max_position_embeddings", "mamba_ssm_dtype"),
)
# corellm reads these from a config of any type, whether or not its class declares them.
_OPTIONAL = (
    *_OF_THE_DECODER,
    *("tie_word_embeddings", "torch_dtype", "quantization_config"),
    *("eos_token_id", "pad_token_id", "is_causal", "is_matryoshka", "matryoshka_dimensions"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)
_READ_AT_THE_TOP = {"dtype", *_OPTIONAL} - {*_OF_THE_DECODER}
_PARTS = "text_config", "vision_config", "audio_config"
_ADD_IT = "If a plugin reads it, add it to config.json."


def apply(stored: Settings, overrides: Settings) -> dict[str, Any]:
    """The settings of a multimodal model's parts are merged, and any other value is replaced."""
    settings = dict(stored)
    for name, value in (overrides := _by_part(stored, overrides)).items():
        if _is_part(name, stored, overrides):
            settings[name] = apply(stored[name], value)
        elif name not in _ROTARY:
            settings[name] = value
    if "torch_dtype" in overrides and "dtype" not in overrides:
        settings["dtype"] = settings.pop("torch_dtype")
    if rotary := {name: overrides[name] for name in _ROTARY if name in overrides}:
        settings = {k: v for k, v in settings.items() if k not in _ROTARY} | _rotary(stored, rotary)
    if (name := "partial_rotary_factor") in overrides:  # A copy in the rotary settings would win.
        for key in settings.keys() & {"rope_scaling", "rope_parameters"}:
            settings[key] = _replaced(settings[key], name, overrides[name])
    _check_windows(stored, overrides)
    return settings


def _replaced(tree: Any, name: str, value: Any) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    return {k: value if k == name else _replaced(v, name, value) for k, v in tree.items()}


def _check_windows(stored: Settings, overrides: Settings) -> None:
    """transformers derives `layer_types` from other settings only if the file has none."""
    if not isinstance(kinds := stored.get("layer_types"), list) or "layer_types" in overrides:
        return
    names = ["max_window_layers", "sliding_window_pattern"]
    names += [] if "sliding_attention" in kinds else ["use_sliding_window", "sliding_window"]
    for name in names:
        if overrides.get(name) and overrides[name] != stored.get(name):
            raise ValueError(
                f"{name} in hf_overrides would change nothing, since config.json's layer_types "
                "says which layers have a window. Give layer_types too."
            )


def _is_part(name: str, *configs: Settings) -> bool:
    return name in _PARTS and all(isinstance(each.get(name), Mapping) for each in configs)


def _by_part(stored: Settings, overrides: Settings) -> dict[str, Any]:
    """A multimodal model's decoder reads only `text_config`, so its settings must go there."""
    if not _is_part("text_config", stored):
        return dict(overrides)
    check_value("text_config in hf_overrides", own := overrides.get("text_config", {}), dict)
    keys = {*stored["text_config"], *_OF_THE_DECODER} - {"architectures", "model_type"}
    inner = {name: value for name, value in overrides.items() if name in keys} | own
    outer = {name: value for name, value in overrides.items() if name in stored or name not in keys}
    shared = {name: value for name, value in inner.items() if name in _READ_AT_THE_TOP}
    return outer | shared | {"text_config": inner}


def by_layer_type(rope: Any) -> bool:
    """Whether rotary settings have an entry for each kind of layer, as Gemma's do."""
    return isinstance(rope, Mapping) and any(isinstance(each, Mapping) for each in rope.values())


def _rotary(stored: Settings, given: Settings) -> dict[str, Any]:
    """Rotary settings have three spellings, and any may meet any other."""
    old = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    new = given.get("rope_scaling") or given.get("rope_parameters") or {}
    check_value("The rotary settings in hf_overrides", new, dict)
    if by_layer_type(old):
        # Settings that name no kind of layer are the full layers', as in an older config.json.
        changes = {"full_attention": given}
        if by_layer_type(new):
            changes = {kind: {"rope_parameters": own} for kind, own in new.items()}
            changes["full_attention"] = {**changes.get("full_attention", {}), **_base(given)}
        kinds = dict(old)
        for kind, change in changes.items():
            if change and not old.get(kind):
                raise ValueError(f"hf_overrides must give rope_parameters for some of {[*old]}.")
            if change:
                flat = _rotary({"rope_parameters": old[kind]}, change)
                kinds[kind] = flat["rope_scaling"] | _base(flat)
        return {"rope_parameters": kinds}
    base = _base(stored) | _base(stored.get("rope_parameters") or {}) | _base(old) | _base(given)
    if by_layer_type(new):
        return base | {"rope_parameters": ({"full_attention": old} if old else {}) | new}
    has_type = not {"type", "rope_type"}.isdisjoint(new)
    if not has_type and new.keys() - {*_NOT_SCALING}:  # It changes a part of the stored scaling.
        if (old.get("rope_type") or old.get("type")) in (None, "default"):
            raise ValueError("The rotary settings in hf_overrides need a rope_type.")
    elif given.keys() != {"rope_theta"}:
        old = {name: value for name, value in old.items() if name in _NOT_SCALING}
    scaling = {name: value for name, value in (old | new).items() if name != "rope_theta"}
    if "type" not in scaling:
        scaling.setdefault("rope_type", "default")
    return base | _base(new) | {"rope_scaling": scaling}


def _base(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name == "rope_theta"}


def check(stored: Settings, overrides: Settings, config: Any, is_known_type: bool) -> None:
    """Refuse a key that nothing reads. A type that transformers lacks may have any key."""
    from transformers.modeling_rope_utils import RopeParameters

    overrides = _by_part(stored, overrides)
    kind = config if isinstance(config, type) else type(config)
    keys = {*stored, *dir(kind), *getattr(config, "attribute_map", ()), *_OPTIONAL}
    keys.update(getattr(config, "__dataclass_fields__", ()))
    rope_keys = {*RopeParameters.__annotations__, "type", "mscale", "mscale_all_dim", "truncate"}
    rope = overrides.get("rope_scaling") or overrides.get("rope_parameters") or {}
    kinds = filter(None, rope.values()) if by_layer_type(rope) else [rope]
    rope_names = [name for own in kinds if isinstance(own, Mapping) for name in own]
    for names, allowed in ((overrides, keys), (rope_names, {*rope_keys, *_NOT_SCALING})):
        for name in set(names) - allowed:
            nearest = difflib.get_close_matches(str(name), allowed, n=1, cutoff=0.8)
            if nearest or is_known_type:
                advice = f"Did you mean {nearest[0]!r}?" if nearest else _ADD_IT
                raise UnknownArgumentError(
                    f"The model has no setting {name!r} for hf_overrides to replace. {advice}"
                )
    for name in overrides:
        if _is_part(name, stored, overrides) and (part := getattr(config, name, None)):
            check(stored[name], overrides[name], part, is_known_type)
