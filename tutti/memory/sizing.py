"""From a stage's settings and its model's config to its footprint and its bytes."""

import contextlib
import logging
from dataclasses import dataclass, replace

from tutti import catalogue
from tutti.errors import SetupError
from tutti.families import installed
from tutti.gguf.files import GgufFiles
from tutti.hub import ModelFiles, expanded
from tutti.memory.card import Card
from tutti.memory.footprint import Footprint, decoder_footprint
from tutti.quantization import Quantization, Scheme, read_quantization
from tutti.settings import DEFAULT_IMAGE_MODEL, DEFAULT_VISION_MODEL, NO_MODEL, StageSettings
from tutti.stage_plan import PlacedStage, cards_of

logger = logging.getLogger(__name__)

# What `--quantization` rounds a decoder's blocks to.
ROUNDED = {"int4": Scheme("int", 4, 32), "int8": Scheme("int", 8)}
# Most formats that only vLLM reads have 4 bits.
_UNKNOWN_BITS = 4.5
# The working memory of a model that is known only by its size.
_GUESSED_WORKING_VALUES = 1 << 29


@dataclass(frozen=True, eq=False)
class SizedStage:
    role: str
    settings: StageSettings
    # Whether its `gpu_memory_utilization` is for it alone, and not for all the stages on its card.
    has_own_share: bool
    model: str
    family: str
    # None if its family cannot tell. It then gets the fixed share of the family's `memory_weights`.
    footprint: Footprint | None
    quantization: Quantization | None = None
    # The bits for each of `block_weights`, if the checkpoint stores them quantized.
    stored_bits: float | None = None

    @property
    def cards(self) -> list[str]:
        return cards_of(self.role, self.settings)

    @property
    def host_weight_bytes(self) -> int:
        """On a CPU, where weights stay in 16 bits at most, unless the dtype is float32."""
        whole = self.with_settings(device="cpu", tensor_parallel_size=1).weight_bytes("cpu", Card(0))
        settings = self.settings
        is_rounded = settings.quantization in ROUNDED and settings.dtype != "float32"
        if not (self.footprint and self.has_cache and is_rounded) or settings.device.startswith("torch:"):
            return whole
        # Tutti's kernels also round the head and the encoders, to one byte. The embeddings keep two.
        return whole - (self.footprint.weights - self.footprint.table_weights // 2)

    @property
    def has_cache(self) -> bool:
        return bool(self.footprint and self.footprint.kv_values)

    def with_settings(self, **changes: object) -> "SizedStage":
        return replace(self, settings=replace(self.settings, **changes))  # type: ignore[arg-type]

    def value_bytes(self, auto_dtype: str) -> int:
        """`auto_dtype` is the card's."""
        dtype = self.settings.dtype
        if dtype == "auto":
            overflows = auto_dtype == "float16" and installed().spec(self.family).overflows_float16
            dtype = "float32" if overflows or self.role == "code2wav" else auto_dtype
        return 4 if dtype == "float32" else 2

    def part_on(self, card: str) -> tuple[float, bool]:
        """The share of its layers that are on `card`, and whether its other weights are too."""
        cards, layers = self.cards, self.footprint.layers if self.footprint else 1
        if self.role != "thinker":
            return 1, True
        at = cards.index(card)
        if self.settings.tensor_parallel_size > 1:
            return 1 / len(cards), at == 0
        return (layers * (at + 1) // len(cards) - layers * at // len(cards)) / layers, at == 0

    def weight_bytes(self, index: str, card: Card) -> int:
        footprint, size = self.footprint or Footprint(), self.value_bytes(card.auto_dtype)
        part, is_first = self.part_on(index)
        rounded = ROUNDED.get(self.settings.quantization)
        bits = self.stored_bits or (bits_per_weight(rounded) if rounded else 8 * size)
        if card.widens_fp8 and self.quantization and any(x.kind == "fp8" for x in self.quantization.schemes):
            bits = 8 * size
        whole = footprint.weights - footprint.offloaded.get(self.settings.image_offload, 0)
        is_parallel = self.role == "thinker" and self.settings.tensor_parallel_size > 1
        divided = footprint.table_weights if is_parallel else 0
        blocks = footprint.block_weights * bits / 8
        return int((blocks + divided * size) * part) + is_first * (whole - divided) * size

    def encoder_bytes(self, card: Card) -> int:
        """A thinker's weights outside its decoder."""
        footprint = self.footprint or Footprint()
        return (footprint.weights - footprint.table_weights) * self.value_bytes(card.auto_dtype)

    def can_divide_heads(self, ranks: int) -> bool:
        sizes = self.footprint.parallel_sizes if self.footprint else ()
        return not sizes or ranks in sizes


def bits_per_weight(scheme: Scheme) -> float:
    """With each group's scale, and its offset in float32."""
    group = (scheme.group or 0) * scheme.block_outputs
    return scheme.bits + ((16 if scheme.symmetric else 48) / group if group else 0)


def size_stage(stage: PlacedStage) -> SizedStage:
    """It reads only configs, and fetches none of a model that loads at first use, and may never be wanted."""
    name = _model_name(stage)
    if not stage.settings.background:
        return _from_configs(stage, name)
    with contextlib.suppress(SetupError):  # Only a request for that model is to fail.
        if expanded(name).is_dir() and (sized := _from_configs(stage, name)).footprint:
            return sized
    return SizedStage(stage.role, stage.settings, stage.has_own_share, name, "", _by_name(name, stage.role))


def _from_configs(stage: PlacedStage, name: str) -> SizedStage:
    role, settings = "thinker" if stage.role == "vision" else stage.role, stage.settings
    resolve = catalogue.resolve_pipeline if role == "diffusion" else catalogue.resolve
    model = catalogue.for_stage(role, resolve(name), settings)
    footprint = _footprint(role, model)
    if footprint and footprint.loads_asr and settings.asr_model != NO_MODEL:
        footprint = _with_asr(footprint, settings.asr_model)
    sized = SizedStage(stage.role, settings, stage.has_own_share, name, model.families()[role], footprint)
    return _with_quantization(sized, model.files()) if model.chats and role != "code2wav" else sized


def _model_name(stage: PlacedStage) -> str:
    settings = stage.settings
    if stage.role == "vision":
        return settings.vision_model or DEFAULT_VISION_MODEL
    if stage.role == "diffusion" and not catalogue.resolve(settings.model).draws:
        return settings.image_model
    return settings.model


def _footprint(role: str, model: catalogue.Model) -> Footprint | None:
    count = installed().spec(model.families()[role]).footprint
    try:
        return count(role, model.files()) if count else None
    except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        # Loading it will say what is wrong with its config.
        logger.warning("the %s of %s cannot be sized from its config: %r", role, model.checkpoint, error)
        return None


def _with_asr(footprint: Footprint, name: str) -> Footprint:
    with contextlib.suppress(SetupError):  # The stage's own error names the right flag.
        if (model := catalogue.resolve(name)).is_asr and (asr := _footprint("thinker", model)):
            weights, working = footprint.weights + asr.weights, footprint.other_values + asr.other_values
            return replace(footprint, weights=weights, other_values=working)
    return footprint


def _with_quantization(stage: SizedStage, files: ModelFiles) -> SizedStage:
    """Raises for a format that the engine cannot read. Only a decoder's blocks are taken to be quantized."""
    is_strict = (stage.role, stage.settings.engine) == ("thinker", "native")
    quantization = read_quantization(files, strict=is_strict)
    if not quantization or (stage.role == "talker" and not _has_quantized_talker(files)):
        return stage
    # Of several schemes the smallest counts, so that nothing is refused that might fit.
    bits = min(
        map(bits_per_weight, quantization.schemes), default=_UNKNOWN_BITS if quantization.refusal else None
    )
    if isinstance(files, GgufFiles) and stage.footprint:  # Each of its tensors has a type of its own.
        # Its embeddings and head are quantized too.
        footprint = decoder_footprint(files.read_json("config.json"))
        bits = 8 * files.weight_bytes / footprint.block_weights
        others = stage.footprint.weights - footprint.weights
        stage = replace(stage, footprint=replace(stage.footprint, weights=others, table_weights=0))
    return replace(stage, quantization=quantization, stored_bits=bits)


def _has_quantized_talker(files: ModelFiles) -> bool:
    """Configs do not say so reliably, but the names of the tensors do."""
    names = files.read_json("model.safetensors.index.json", optional=True).get("weight_map", ())
    return any(name.startswith("talker.") and "scale" in name.rpartition(".")[2] for name in names)


def _by_name(name: str, role: str) -> Footprint:
    """A model that is not in `tutti doctor`'s table counts as the default one."""
    presets = catalogue.presets()
    gigabytes = {
        presets[size.name].checkpoint if size.name in presets else size.name: size.gigabytes
        for spec in installed().specs.values()
        for size in spec.sizes
    }
    default = DEFAULT_VISION_MODEL if role == "vision" else DEFAULT_IMAGE_MODEL
    known = gigabytes.get(presets[name].checkpoint if name in presets else name, gigabytes.get(default, 0))
    weights = int(known * 1e9 / 2)
    offloaded = {"encoder": weights // 4, "all": weights}
    return Footprint(weights=weights, offloaded=offloaded, other_values=_GUESSED_WORKING_VALUES)
