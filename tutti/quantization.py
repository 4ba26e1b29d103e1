"""How a checkpoint is quantized, from its JSON files alone, so that no weight has to be downloaded first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles

Json = dict[str, Any]

MODELSLIM_DESCRIPTION = "quant_model_description.json"
# ModelSlim's format for MindIE adds one of these to the names of its files.
MODELSLIM_SUFFIXES = ("w8a8", "w8a8_dynamic", "w8a8_mix", "w8a8s", "w8a16")

_REMEDY = (
    "Choose the 16-bit original, which --quantization int4 can round as it loads, or an edition in AWQ, "
    "GPTQ, compressed-tensors (W4A16, W8A16, W8A8, FP8), block FP8, ModelSlim's W8A8 or GGUF. On Ascend, "
    "choose the original or W8A8, which both chips run."
)


@dataclass(frozen=True)
class Scheme:
    """How some of a checkpoint's layers are stored."""

    kind: Literal["int", "fp8"]
    bits: int
    # The inputs that share a scale. None if an output, or the whole layer, has one scale.
    group: int | None = None
    symmetric: bool = True
    # GPTQ's activation order: a group's inputs are not adjacent.
    reordered: bool = False
    # W8A8: it was made for products whose inputs are rounded to int8, or to FP8, too.
    int8_inputs: bool = False
    fp8_inputs: bool = False
    # The outputs that share a scale, in block FP8.
    block_outputs: int = 1

    def __post_init__(self) -> None:
        for size in (self.bits, self.block_outputs, 1 if self.group is None else self.group):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{size!r} is not a size")

    def __str__(self) -> str:
        name = "FP8" if self.kind == "fp8" else f"W{self.bits}A{8 if self.int8_inputs else 16}"
        groups = f" in groups of {self.group}" if self.group else ""
        return name + groups + (" with activation order" if self.reordered else "")


@dataclass(frozen=True)
class Quantization:
    # The layout of its tensors: awq, gptq, gptq_v2, compressed-tensors, fp8, modelslim or gguf.
    format: str
    # Usually one. A layer's own tensors say which it has, if any.
    schemes: tuple[Scheme, ...]
    # Why Tutti cannot read its quantized layers, if it cannot. vLLM may.
    refusal: str = ""
    # ModelSlim's own names for its schemes, whether or not Tutti reads them.
    modelslim_schemes: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return f"{self.format} ({'; '.join(map(str, self.schemes))})" if self.schemes else self.format


class _Unsupported(Exception):
    """Its argument names the format."""


def read_quantization(files: ModelFiles, *, strict: bool = True) -> Quantization | None:
    """None if the checkpoint is not quantized. If `strict`, a format that Tutti cannot read is an error."""
    config, description = files.read_json("config.json", optional=True), {}
    try:
        if config and (description := modelslim_description(files, config)):
            return _modelslim(description)
        return _from_config(config)
    except _Unsupported as error:
        refusal = f"The model {files.name} is quantized as {error}, which Tutti cannot run. {_REMEDY}"
        if strict:
            raise SetupError(refusal) from None
        return Quantization("modelslim" if description else "other", (), refusal, _scheme_names(description))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        source = "ModelSlim's description file" if description else "the quantization_config of config.json"
        raise SetupError(
            f"In the model {files.name}, {source} cannot be read ({cause}). Download that file again."
        ) from error


def quantization_entry(config: Json) -> Json:
    """config.json's quantization_config, wherever the tool put it. It may be empty."""
    thinker = config.get("thinker_config") or {}
    parts = (config, config.get("text_config") or {}, thinker, thinker.get("text_config") or {})
    entries = (part.get(key) for part in parts for key in ("quantization_config", "compression_config"))
    return next(filter(None, entries), {})


def _from_config(config: Json) -> Quantization | None:
    if isinstance(config.get("quantization"), dict) and "group_size" in config["quantization"]:
        raise _Unsupported("MLX")
    if not (entry := quantization_entry(config)):
        return None
    is_bitsandbytes = entry.get("load_in_4bit") or entry.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else str(entry["quant_method"]).lower()
    method = method.replace("_", "-").removeprefix("intel/")
    if method not in _METHODS:
        raise _Unsupported(quoted(method))
    return _METHODS[method](entry)


def _integers(tool: str, entry: Json, overrides: Json | None = None) -> tuple[Scheme, ...]:
    """`overrides` has other settings for some layers, by name or pattern."""
    schemes = []
    for override in (entry, *(overrides or {}).values()):
        layer = entry | (override or {})
        if (bits := layer["bits"]) in (16, 32):
            continue
        if bits not in (4, 8):
            raise _Unsupported(f"{tool} in {bits} bits")
        group = None if layer["group_size"] == -1 else layer["group_size"]
        reordered = bool(group and layer.get("desc_act") and not layer.get("static_groups"))
        schemes.append(Scheme("int", bits, group, layer.get("sym", True), reordered))
    return tuple(dict.fromkeys(schemes))


def _awq(entry: Json) -> Quantization:
    version = str(entry.get("version") or entry.get("format") or "gemm").lower()
    if version != "gemm" or entry.get("backend") == "llm-awq":
        raise _Unsupported(f"AWQ in the layout {quoted('llm-awq' if version == 'gemm' else version)}")
    if entry["bits"] != 4:
        raise _Unsupported(f"AWQ in {entry['bits']} bits")
    schemes = _integers("AWQ", entry | {"sym": not entry.get("zero_point", True), "desc_act": False})
    return Quantization("awq", schemes)


def _gptq(entry: Json) -> Quantization:
    layout = entry.get("checkpoint_format") or entry.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or entry.get("is_marlin_format"):
        raise _Unsupported(f"GPTQ in the layout {quoted('marlin' if layout == 'gptq' else layout)}")
    if entry.get("pack_dtype", "int32") != "int32":
        raise _Unsupported(f"GPTQ packed into {quoted(entry['pack_dtype'])}")
    if entry.get("rotation"):
        raise _Unsupported("GPTQ with rotated activations")
    return Quantization(layout, _integers("GPTQ", entry, entry.get("dynamic")))


def _auto_round(entry: Json) -> Quantization:
    """Intel's tool has a config of its own, and the tensors of GPTQ or AWQ."""
    packing = entry.get("packing_format") or entry.get("backend") or "auto_round:auto_gptq"
    if not str(entry.get("data_type", "int")).startswith("int") or (entry.get("act_bits") or 16) < 16:
        raise _Unsupported(f"AutoRound's {quoted(entry.get('data_type'))} with rounded activations or floats")
    is_v1 = "gptq" in packing and "gptqmodel" not in packing
    layout = "awq" if "awq" in packing else "gptq" if is_v1 else "gptq_v2"
    return Quantization(layout, _integers("AutoRound", entry, entry.get("extra_config")))


def _fp8(entry: Json) -> Quantization:
    if entry.get("fmt", "e4m3") != "e4m3":
        raise _Unsupported(f"FP8 in the form {quoted(entry['fmt'])}")
    outputs, group = entry.get("weight_block_size") or (1, None)
    return Quantization("fp8", (Scheme("fp8", 8, group, fp8_inputs=True, block_outputs=outputs),))


def _modelopt(entry: Json) -> Quantization:
    algorithm = entry.get("quantization", entry)["quant_algo"]
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        raise _Unsupported(f"ModelOpt's {quoted(algorithm)}")
    return _fp8({})


def _compressed_tensors(entry: Json) -> Quantization:
    for layout in (entry.get("format") or "", (entry.get("sparsity_config") or {}).get("format") or ""):
        if layout.startswith(("sparse", "marlin", "nvfp", "mxfp", "lut")):
            raise _Unsupported(f"compressed-tensors in the layout {quoted(layout)}")
    transforms = ((entry.get("transform_config") or {}).get("config_groups") or {}).values()
    if any(not use["location"].startswith("weight") for group in transforms for use in group["apply"]):
        raise _Unsupported("compressed-tensors with rotated activations (SpinQuant or QuIP)")
    # A dense checkpoint has scales, but its weights were saved without applying them.
    groups = () if entry.get("format") == "dense" else (entry.get("config_groups") or {}).values()
    schemes = (_compressed_scheme(group, entry.get("format")) for group in groups if group.get("weights"))
    return Quantization("compressed-tensors", tuple(dict.fromkeys(schemes)))


def _compressed_scheme(group: Json, layout: str | None) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind, bits, size = weights.get("type", "int"), weights["num_bits"], weights.get("group_size")
    if (kind, bits) == ("float", 4):
        raise _Unsupported("NVFP4" if size == 16 else "MXFP4")
    if (kind, bits) not in (("int", 4), ("int", 8), ("float", 8)):
        raise _Unsupported(f"compressed-tensors with {kind} weights of {bits} bits")
    if bits == 4 and (group.get("format") or layout) in ("int-quantized", "naive-quantized"):
        raise _Unsupported("compressed-tensors with 4-bit weights that are not packed (W4A8)")
    outputs, size = weights.get("block_structure") or (1, None if size == -1 else size)
    rounds_inputs = bits == 8 and (inputs.get("type", "int"), inputs.get("num_bits")) == (kind, 8)
    return Scheme(
        "int" if kind == "int" else "fp8",
        bits,
        size,
        symmetric=weights.get("symmetric", True),
        reordered=weights.get("actorder") in (True, "group", "dynamic"),
        int8_inputs=rounds_inputs and kind == "int",
        fp8_inputs=rounds_inputs and kind == "float",
        block_outputs=outputs,
    )


def modelslim_description(files: ModelFiles, config: Json) -> Json:
    # On the hub, each name that is tried costs a request.
    suffixes = [config["quantize"]] if isinstance(config.get("quantize"), str) else []
    suffixes += (*MODELSLIM_SUFFIXES, "w8a8sc") if files.is_local else ()
    names = (MODELSLIM_DESCRIPTION, *(f"quant_model_description_{suffix}.json" for suffix in suffixes))
    return next(filter(None, (files.read_json(name, optional=True) for name in names)), {})


def _modelslim(description: Json) -> Quantization:
    # In an omni edition every key starts with "thinker.", even those that name no tensor.
    description = {key.removeprefix("thinker."): value for key, value in description.items()}
    if (description.get("metadata") or {}).get("quarot"):
        raise _Unsupported("ModelSlim's QuaRot with rotated activations")
    names, schemes = _scheme_names(description), []
    for name in names:
        if name.lower() not in MODELSLIM_SUFFIXES:
            raise _Unsupported(f"ModelSlim's {quoted(name)}")
        groups = (None, description.get("group_size") or None)
        schemes += [Scheme("int", 8, group, int8_inputs=name != "W8A16") for group in groups]
    return Quantization("modelslim", tuple(dict.fromkeys(schemes)), modelslim_schemes=names)


def _scheme_names(description: Json) -> tuple[str, ...]:
    return tuple(sorted({kind for key, kind in description.items() if key.endswith(".weight")} - {"FLOAT"}))


_METHODS: dict[str, Callable[[Json], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "sparseml": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "modelopt": _modelopt,
    # The entry that `tutti.hub` derives from a GGUF file, whose tensors each have a type of their own.
    "gguf": lambda entry: Quantization("gguf", ()),
}
