"""Which quantization schemes our engine runs, from what a config states."""

from typing import Any, NamedTuple

from draftloop.kernels.quantized import GROUP_GRAIN

_KEYS = "quantization_config", "quantization"
_FORMATS = "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"
_TYPES = ("int", 8), ("int", 4), ("float", 8)


class Spans(NamedTuple):
    """How many outputs, and how many inputs, one scale may cover, besides one or all."""

    outputs: set[int]
    inputs: set[int]


def stated_quantization(config: Any) -> Any:
    """The quantization scheme that the config states, if any."""
    places = config, config.get_text_config()
    schemes = (getattr(x, key, None) for x in places for key in _KEYS)
    return next(filter(None, schemes), None)


def quantization_refusal(scheme: Any, methods: tuple[str, ...]) -> str | None:
    """Why our engine cannot run weights of this scheme, in an architecture that has `methods`."""
    method = scheme.get("quant_method", "by its config") if isinstance(scheme, dict) else scheme
    quantized = f"it is quantized ({method})"
    if not isinstance(scheme, dict) or method not in methods:
        return f"{quantized}, and this architecture runs as {' or '.join(['floats', *methods])}"
    try:
        fault = _compressed_fault(scheme) if method == "compressed-tensors" else None
        if not fault and (odd := [x for x in spans(scheme).inputs if x % GROUP_GRAIN]):
            fault = f"a scale for every {min(odd)} inputs"
    except (AttributeError, LookupError, TypeError, ValueError):
        fault = "settings that cannot be read"
    return fault and f"{quantized}, with {fault}"


def spans(scheme: dict[str, Any]) -> Spans:
    stated = [scheme.get("weight_block_size", (128, 128))]
    if scheme["quant_method"] == "compressed-tensors":
        stated = [x.get("block_structure") or (1, x.get("group_size")) for x in _weights(scheme)]
    blocks = [(rows, columns) for rows, columns in filter(None, stated) if (columns or 0) > 0]
    return Spans({rows for rows, _ in blocks if rows > 0}, {columns for _, columns in blocks})


def _weights(scheme: dict[str, Any]) -> list[dict[str, Any]]:
    return [x["weights"] for x in scheme["config_groups"].values() if x.get("weights")]


def _compressed_fault(scheme: dict[str, Any]) -> str | None:
    if scheme.get("transform_config"):
        return "transforms of its activations"
    if (sparsity := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the format {sparsity}"
    formats = {x.get("format") or scheme["format"] for x in scheme["config_groups"].values()}
    if other := formats.difference(_FORMATS):
        return f"the format {min(other)}"
    for weights in _weights(scheme):
        if (kind := (weights.get("type", "int"), weights.get("num_bits", 8))) not in _TYPES:
            return f"{kind[0]}{kind[1]} weights"
        if not weights.get("symmetric", True):
            return "zero points"
        if weights.get("actorder") in (True, "group", "dynamic"):
            return "reordered groups (actorder)"
    return None
