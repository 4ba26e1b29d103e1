"""Every server setting, declared once. Each is a flag, and a `TUTTI_<FLAG>` variable."""

import ipaddress
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar

from tutti.speculative_config import speculation

T = TypeVar("T")

DEFAULT_MODEL = "compact"
DEFAULT_IMAGE_MODEL = "SimianLuo/LCM_Dreamshaper_v7"
DEFAULT_TTS_MODEL = "piper"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
DEFAULT_TURN_MODEL = "pipecat-ai/smart-turn-v3"
NO_MODEL = "none"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_HTTP_PORT = 8000
DEFAULT_GRPC_PORT = 50051
DEFAULT_MEMORY_SHARE = 0.9
# Clients written for OpenAI have these names built in.
OPENAI_VOICES = {
    "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable",
    "marin", "nova", "onyx", "sage", "shimmer", "verse",
}  # fmt: skip


@dataclass(frozen=True)
class Flag(Generic[T]):
    """A setting named `max_size` is the flag --max-size, and the variable TUTTI_MAX_SIZE."""

    name: str
    default: T
    # Raises ValueError("must be ...") for bad text. It must accept `str(value)`, which a child process gets.
    parse: Callable[[str], T]
    metavar: str
    help: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise ValueError(f"the flag's name {self.name!r} must have the form max_size")
        if self.parse is switch and self.default:
            raise ValueError(f"the switch {self.option} must be off by default")

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")


def declared_flags(kind: Any) -> list[Flag[Any]]:
    """The flags that a settings class declares itself, without those of the model families."""
    return [Flag(each.name, each.default, **each.metadata) for each in fields(kind) if each.metadata]


def _setting(default: T, parse: Callable[[str], Any], metavar: str, text: str, kw_only: bool = False) -> T:
    """A new setting is `kw_only`, so that the released ones keep their positions."""
    return field(
        default=default, kw_only=kw_only, metadata={"parse": parse, "metavar": metavar, "help": text}
    )


def port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise ValueError("must be a port from 1 to 65535")
    return int(text)


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError("must be a whole number above 0")
    return int(text)


def number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("must be a whole number")
    return int(text)


def seconds(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("must be a whole number of seconds")
    return int(text)


def json_object(text: str) -> str:
    try:
        if isinstance(json.loads(text), dict):
            return text
    except ValueError:
        pass
    raise ValueError('must be a JSON object, as {"name": 1}')


def share(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and 0 < float(text) <= 1):
        raise ValueError("must be a number above 0 and at most 1")
    return float(text)


def secret(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty, which would leave the server open")
    return text


def switch(text: str) -> bool:
    return one_of("true", "false", "1", "0", "yes", "no", "on", "off")(text) in ("true", "1", "yes", "on")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text.lower()

    return parse


def listed(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def words(text: str) -> tuple[str, ...]:
    """As a flag, such a setting takes several arguments."""
    return tuple(text.split())


def addresses(text: str) -> tuple[str, ...]:
    for item in listed(text):
        host, _, digits = item.rpartition(":")
        if not host or "/" in host or not digits.isdecimal():
            raise ValueError("must be HOST:PORT, or several with commas between")
        port(digits)
    return listed(text)


def port_range(text: str) -> str:
    if not (re.fullmatch(r"[0-9]+(-[0-9]+)?", text) and port_numbers(text)):
        raise ValueError("must be a port, or a range such as 50000-50009")
    return text


def port_numbers(text: str) -> range:
    return range(port(text.partition("-")[0]), port(text.rpartition("-")[2]) + 1)


def ip_addresses(text: str) -> tuple[str, ...]:
    try:
        return tuple(str(ipaddress.ip_address(item.strip("[]"))) for item in listed(text))
    except ValueError:
        raise ValueError("must be an IP address, or several with commas between") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def origins(text: str) -> tuple[str, ...]:
    """Origins in the form that a browser sends. `text` has commas between them, or is JSON as for vLLM."""
    items = listed(re.sub(r"^\s*\[(.*)\]\s*$", r"\1", text.lower()).replace('"', ""))
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+/?", item) for item in items):
        raise ValueError("must be * or origins such as https://app.example:8443, with commas between")
    return tuple(item.rstrip("/").removesuffix(":443" if item[:6] == "https:" else ":80") for item in items)


def modalities(text: str) -> tuple[str, ...]:
    return tuple(map(one_of("text", "audio"), listed(text)))


def stage_list(text: str) -> tuple[str, ...]:
    stage = one_of("thinker", "talker", "code2wav", "diffusion", "vision", "auto", "none")
    return tuple(map(stage, listed(text)))


def limits(text: str) -> tuple[str, ...]:
    """From "image=4,video=1", or the same as a JSON object, which is how vLLM takes it."""
    pairs = listed(re.sub(r"[{}\"' ]", "", text).replace(":", "="))
    if not all(re.fullmatch(r"(image|video|audio)=[0-9]+", pair) for pair in pairs):
        raise ValueError("must be as image=4,video=1,audio=2")
    return pairs


def voice_map(text: str) -> tuple[str, ...]:
    pairs = voice_pairs(listed(text))
    if not (pairs.keys() <= OPENAI_VOICES and all(pairs.values()) and len(pairs) == len(listed(text))):
        names = ", ".join(sorted(OPENAI_VOICES))
        raise ValueError(f"must be as alloy=VOICE,echo=VOICE, with each name once, from: {names}")
    return listed(text)


def voice_pairs(items: Sequence[str]) -> dict[str, str]:
    return {name.strip().casefold(): voice.strip() for name, _, voice in (x.partition("=") for x in items)}


def item_limits(pairs: tuple[str, ...]) -> dict[str, int]:
    return {kind: int(most) for kind, most in (pair.split("=") for pair in pairs)}


@dataclass(frozen=True)
class ModelSettings:
    """What is served. All stages of one model must agree on these."""

    model: str = _setting(DEFAULT_MODEL, str, "MODEL", "a preset, a hub name, a folder or a GGUF file")
    asr_model: str = _setting(
        "openai/whisper-base",
        str,
        "MODEL",
        "the Whisper (ASR) for a model with no audio encoder: a hub name, a folder, or 'none'",
    )
    asr_full_window: bool = _setting(
        False,
        switch,
        "",
        "always encode all of Whisper's padding to 30 s, which is much slower on short audio",
    )
    voice: tuple[str, ...] = _setting(
        (),
        listed,
        "VOICE[,VOICE]",
        "the voices, the default first. For Piper: names, .onnx files or folders (default: "
        "en_US-ljspeech-medium). For Kokoro: names, .bin files or folders (default: all, af_heart first). "
        "For MiniMind-O: NAME=RECORDING, or .pt files of its authors' voices",
    )
    # MiniMind-O's spec declares these four flags. They are also fields, because that API is released.
    audio_encoder: str = "FunAudioLLM/SenseVoiceSmall"
    vision_encoder: str = "jingyaogong/siglip2-base-p32-256-ve"
    codec_model: str = "kyutai/mimi"
    speaker_model: str = "funasr/campplus"
    text_only: bool = _setting(False, switch, "", "reply with text only: no speech and no images")
    limit_mm_per_prompt: tuple[str, ...] = _setting(
        (), limits, "KIND=N[,…]", "the most items of image, video or audio in one prompt (default: 256 each)"
    )
    media_cache_bytes: int = _setting(4 << 30, count, "BYTES", "the most host memory for encoded media")
    image_model: str = _setting(
        DEFAULT_IMAGE_MODEL,
        str,
        "MODEL",
        "the diffusers pipeline for images: a hub name, a folder, or 'none'",
    )
    image_offload: str = _setting(
        "none",
        one_of("none", "encoder", "all"),
        "PARTS",
        "which of the image model's weights stay in host memory: none, encoder or all",
    )
    max_image_pixels: int = _setting(2048 * 2048, count, "N", "the most pixels in a generated image")
    vae_use_tiling: bool = _setting(False, switch, "", "decode every image in tiles, to save memory")
    tts_model: str = _setting(
        DEFAULT_TTS_MODEL,
        str,
        "MODEL",
        "the text-to-speech for a model with no talker: piper, kokoro, a hub name, a folder, or 'none'",
        kw_only=True,
    )
    vision_model: str | None = _setting(
        None,
        str,
        "MODEL",
        "the model that answers about pictures and video for a text-only model, or 'none' "
        f"(default: {DEFAULT_VISION_MODEL} for compact, and otherwise none)",
        kw_only=True,
    )
    served_model_name: tuple[str, ...] = _setting(
        (),
        words,
        "NAME",
        "the model's names in the API, in place of MODEL. Replies use the first. With several models, give "
        "one argument for each, with commas between its names",
        kw_only=True,
    )
    max_input_pixels: int | None = _setting(
        None,
        count,
        "N",
        "for Qwen's models, the most pixels that a picture keeps unless a request sets max_pixels (default: "
        "the checkpoint's, or fewer if memory is short)",
        kw_only=True,
    )
    # The values of the model families' own flags, by name. Read one with `value_of`.
    family_flags: Mapping[str, Any] = field(default_factory=dict, kw_only=True, hash=False)

    @property
    def names(self) -> tuple[str, ...]:
        """What requests call the model."""
        return listed(",".join(self.served_model_name)) or (self.model,)

    def value_of(self, flag: Flag[T]) -> T:
        value: T = self.family_flags.get(flag.name, vars(self).get(flag.name, flag.default))
        return value


@dataclass(frozen=True)
class ComputeSettings:
    """How one stage runs. Under `tutti serve` each also has a form for one stage, as --talker-device."""

    device: str = _setting(
        "auto",
        str,
        "DEVICE",
        "auto, cpu, cuda[:N], ascend910[:N], ascend310p[:N], or torch:DEVICE for plain PyTorch. "
        "Several, with commas between, split the thinker's layers",
    )
    dtype: str = _setting(
        "auto",
        one_of("auto", "float32", "float16", "bfloat16"),
        "DTYPE",
        "auto, float32, float16 or bfloat16",
    )
    quantization: str = _setting(
        "auto",
        one_of("auto", "none", "int8", "int4"),
        "METHOD",
        "rounds 16-bit weights as they load: int4, int8 (CPU only), none, or auto: int8 for the presets "
        "compact, smolvlm and smolvlm2 on a CPU, and otherwise none",
    )
    max_model_len: int | None = _setting(
        None, count, "N", "the longest prompt plus reply, in tokens (default: the model's, if it fits)"
    )
    max_num_seqs: int | None = _setting(None, count, "N", "the most requests in one step")
    max_num_batched_tokens: int | None = _setting(None, count, "N", "the most tokens in one step")
    gpu_memory_utilization: float | None = _setting(
        None, share, "SHARE", "the share of a card's memory to use (default: 0.9, or more if memory is short)"
    )
    kv_cache_memory_bytes: int | None = _setting(None, count, "BYTES", "the size of the KV cache")
    enforce_eager: bool = _setting(False, switch, "", "do not use CUDA or NPU graphs")
    threads: int | None = _setting(None, count, "N", "CPU threads (default: this stage's share of the cores)")
    engine: str = _setting(
        "native", one_of("native", "vllm"), "NAME", "what runs the thinker: native or vllm"
    )
    tensor_parallel_size: int = _setting(
        1, count, "N", "with --engine vllm, the cards for tensor parallelism"
    )
    engine_args: str | None = _setting(
        None, json_object, "JSON", "with --engine vllm, further engine arguments, as one object"
    )
    weight_cache_dir: str | None = _setting(
        None,
        str,
        "DIR",
        "where a CPU's packed weights are kept for the next start, or 'none' (default: "
        "~/.cache/tutti/weights, for a model of 64 MiB or more)",
        kw_only=True,
    )
    weight_cache_bytes: int = _setting(64 << 30, count, "BYTES", "the most that is kept there", kw_only=True)
    speculative_config: str | None = _setting(
        None,
        speculation,
        "JSON",
        "the thinker's speculative decoding, with vLLM's keys, or 'none' (default: prompt lookup on a CPU, "
        "and none on a card)",
        kw_only=True,
    )


@dataclass(frozen=True)
class ProcessSettings:
    """What the gateway and the stages have in common."""

    drain_seconds: int = _setting(
        120, seconds, "SECONDS", "how long replies in flight may take to finish after SIGTERM"
    )
    log_format: str = _setting(
        "text", one_of("text", "json"), "FORMAT", "text, or json for one object a line"
    )
    disable_log_requests: bool = _setting(False, switch, "", "log only the requests that fail")
    stage_ssl_certfile: str | None = _setting(
        None, str, "FILE", "this process's certificate, for mutual TLS between the gateway and the stages"
    )
    stage_ssl_keyfile: str | None = _setting(None, str, "FILE", "the private key of that certificate")
    stage_ssl_ca_certs: str | None = _setting(
        None, str, "FILE", "the authority that signed the certificates of the gateway and the stages"
    )


@dataclass(frozen=True)
class StageSettings(ComputeSettings, ModelSettings, ProcessSettings):
    host: str = _setting(DEFAULT_HOST, str, "HOST", "the address to listen on")
    metrics_port: int | None = _setting(None, port, "PORT", "serve Prometheus metrics on this port")
    port: int | None = _setting(None, port, "PORT", "the gRPC port (default: 50061 to 50065, by stage)")
    background: bool = _setting(
        False,
        switch,
        "",
        "for a thinker or a diffusion stage: fetch and load the model at first use. Diffusion also leaves "
        "the CPU to other stages",
    )
    shares_card_with: tuple[str, ...] = _setting(
        (),
        stage_list,
        "STAGE[,STAGE]",
        "the model's stages that run on the same card, or 'auto' for all that fit. They divide "
        "--gpu-memory-utilization (default: none, and that flag is this stage's own share)",
        kw_only=True,
    )
    # From `tutti serve`: all of its stages, for the memory plan. See `tutti.stage_plan.layouts`.
    layout: str = field(default="", kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class DoorSettings(ProcessSettings):
    """How clients reach the gateway: its ports, authentication and limits."""

    host: str = _setting(DEFAULT_HOST, str, "HOST", "the address to listen on")
    grpc_port: int | None = _setting(
        None, port, "PORT", f"the gRPC port (default: {DEFAULT_GRPC_PORT}, or any free one if that is busy)"
    )
    port: int = _setting(DEFAULT_HTTP_PORT, port, "PORT", "the HTTP port")
    api_key: str | None = _setting(None, secret, "KEY", "require this key of every client")
    ssl_certfile: str | None = _setting(None, str, "FILE", "serve HTTP and gRPC over TLS, with this PEM file")
    ssl_keyfile: str | None = _setting(None, str, "FILE", "its private key, unless that is in the same file")
    allowed_origins: tuple[str, ...] = _setting(
        (), origins, "URL[,URL]", "the web pages that may use the API besides its own, or * for all"
    )
    max_concurrent_requests: int | None = _setting(
        None,
        count,
        "N",
        "the most replies, and the most images, in progress at once (default: twice the --max-num-seqs "
        "of all thinkers, or diffusion stages, and at least 32)",
    )
    max_queued_requests: int = _setting(1024, number, "N", "how many more may wait; the rest get 429")
    max_queue_seconds: int = _setting(300, count, "SECONDS", "the longest wait in the queue, before 429")
    client_timeout_seconds: int = _setting(
        120, count, "SECONDS", "how long a client may stop sending its request, or reading its reply"
    )
    default_modalities: tuple[str, ...] = _setting(
        ("text",), modalities, "text[,audio]", "what a request without `modalities` gets"
    )
    allowed_media_dir: str | None = _setting(None, str, "DIR", "let file: URLs read files in this folder")
    allow_private_media_urls: bool = _setting(
        False, switch, "", "let media URLs point at loopback and private addresses"
    )
    voice_map: tuple[str, ...] = _setting(
        (),
        voice_map,
        "NAME=VOICE[,…]",
        "the served voice for each of OpenAI's voice names, as alloy=af_heart (default: the default voice)",
        kw_only=True,
    )
    turn_model: str = _setting(
        DEFAULT_TURN_MODEL,
        str,
        "MODEL",
        "the Smart Turn v3 for Realtime's semantic_vad, fetched at first use: a hub name, a folder, an .onnx "
        "file, or 'none'",
        kw_only=True,
    )

    webrtc_ports: str | None = _setting(
        None,
        port_range,
        "PORT[-PORT]",
        "all WebRTC calls share one UDP port: the first of these that is free (default: the same as --port)",
        kw_only=True,
    )
    webrtc_address: tuple[str, ...] = _setting(
        (),
        ip_addresses,
        "IP[,IP]",
        "where clients reach that port, such as a public address in front of a NAT (default: --host)",
        kw_only=True,
    )
    webrtc_stun_server: tuple[str, ...] = _setting(
        (), addresses, "HOST:PORT", "also ask this STUN server for that address", kw_only=True
    )

    @property
    def url(self) -> str:
        """Where a client on this machine finds the gateway."""
        host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(self.host, self.host)
        host = f"[{host}]" if ":" in host else host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


@dataclass(frozen=True)
class GatewaySettings(DoorSettings):
    thinker: tuple[str, ...] = _setting((), addresses, "HOST:PORT[,…]", "where the thinker listens")
    talker: tuple[str, ...] = _setting((), addresses, "HOST:PORT[,…]", "where the talker listens")
    code2wav: tuple[str, ...] = _setting((), addresses, "HOST:PORT[,…]", "where code2wav listens")
    diffusion: tuple[str, ...] = _setting((), addresses, "HOST:PORT[,…]", "where the diffusion stage listens")
    vision: tuple[str, ...] = _setting(
        (), addresses, "HOST:PORT[,…]", "where the thinker of a --vision-model listens", kw_only=True
    )
    required_models: tuple[str, ...] = _setting(
        (),
        listed,
        "NAME[,NAME]",
        "the models that /health waits for, the default one first (default: the model at the first address)",
        kw_only=True,
    )
