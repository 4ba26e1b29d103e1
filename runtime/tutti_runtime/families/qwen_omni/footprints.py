"""What the stages of the Qwen families hold in memory. Biases and norms are too small to count."""

import math
from dataclasses import replace

from tutti.hub import ModelFiles
from tutti.memory.footprint import Footprint, Json, Pictures, decoder_footprint, transformer_weights

# Qwen2.5-Omni's vocoder: the frames of mel in its largest window, and its solver's evaluations.
_MEL_FRAMES, _EVALUATIONS = 288, 36
# Qwen3-Omni's vocoder: the codec frames in its largest chunk.
_CODEC_FRAMES = 16
# How many tensors of a vocoder's largest size are live at once.
_LIVE_TENSORS = 12


def qwen2_5_vl(role: str, files: ModelFiles) -> Footprint:
    return replace(_thinker(files.read_json("config.json"), files), loads_asr=True)


def qwen2_5_omni(role: str, files: ModelFiles) -> Footprint:
    config = files.read_json("config.json")
    if role == "thinker":
        return _omni_thinker(config, files)
    if role == "code2wav":
        return _token2wav(config["token2wav_config"])
    talker = config["talker_config"]
    # Its table is as wide as the thinker, and one projection narrows both.
    width, hidden = talker["embedding_size"], talker["hidden_size"]
    return decoder_footprint(talker, (width - hidden) * talker["vocab_size"] + width * hidden)


def qwen3_omni(role: str, files: ModelFiles) -> Footprint:
    config = files.read_json("config.json")
    if role == "thinker":
        return _omni_thinker(config, files)
    if role == "code2wav":
        return _code2wav(config["code2wav_config"])
    talker = config["talker_config"]
    text, predictor = talker["text_config"], decoder_footprint(talker["code_predictor_config"])
    projections = 2 * text["intermediate_size"] * (talker["thinker_hidden_size"] + text["hidden_size"])
    tables = predictor.weights * (talker["num_code_groups"] - 1)
    return decoder_footprint(text, projections + predictor.block_weights + tables)


def _thinker(config: Json, files: ModelFiles) -> Footprint:
    text, vision = config.get("text_config") or config, config["vision_config"]
    return replace(decoder_footprint(text, _vision_weights(vision)), pictures=_pictures(vision, files))


def _omni_thinker(config: Json, files: ModelFiles) -> Footprint:
    own = config["thinker_config"]
    thinker, audio = _thinker(own, files), own["audio_config"]
    width, channels = audio["d_model"], audio.get("downsample_hidden_size", 0)
    blocks = transformer_weights(audio["encoder_layers"], width, audio["encoder_ffn_dim"])
    convolutions = 18 * channels**2 + channels * audio["num_mel_bins"] // 8 * width + 3 * width**2
    weights = thinker.weights + blocks + convolutions + width * audio["output_dim"]
    states = own["text_config"]["hidden_size"] if config.get("enable_audio_output", True) else 0
    return replace(thinker, weights=weights, state_values=states)


def _vision_weights(config: Json) -> int:
    hidden, deepstack = config["hidden_size"], config.get("deepstack_visual_indexes")
    blocks = transformer_weights(config["depth"], hidden, config["intermediate_size"], is_gated=not deepstack)
    merged = hidden * config.get("spatial_merge_size", 2) ** 2
    merger: int = merged * (merged + config["out_hidden_size"])
    return blocks + (1 + len(deepstack or ())) * merger


def _pictures(config: Json, files: ModelFiles) -> Pictures:
    # A whole processor, saved again, keeps these settings inside its own file.
    limits = files.read_json("preprocessor_config.json", optional=True)
    if "patch_size" not in limits:
        limits = files.read_json("processor_config.json", optional=True).get("image_processor") or limits
    size = limits.get("size") or {}
    patches = config.get("spatial_merge_size", 2) ** 2
    token_pixels = patches * config.get("patch_size", 14) ** 2
    pixels = limits.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    # Fitted to the peak of live tensors in both encoders, counted on a CPU at their real widths.
    live = 9 * config["hidden_size"] + 17 * config["intermediate_size"] // 5
    return Pictures(token_pixels, int(pixels or 1280 * token_pixels), patches * live)


def _token2wav(config: Json) -> Footprint:
    """The transformer's modulations are computed once, on the host, so their weights are not counted."""
    dit, bigvgan = config["dit_config"], config["bigvgan_config"]
    hidden, layers = dit.get("hidden_size") or dit["dim"], dit.get("num_hidden_layers") or dit["depth"]
    weights = transformer_weights(layers, hidden, int(hidden * dit.get("ff_mult", 2)))
    weights += dit["num_embeds"] * dit["emb_dim"]
    width, rates = bigvgan["upsample_initial_channel"], bigvgan.get("upsample_rates", (5, 3, 2, 2, 2, 2))
    frame_values = (width >> len(rates)) * math.prod(rates)
    for taps in bigvgan.get("upsample_kernel_sizes", (11, 7, 4, 4, 4, 4)):
        width //= 2
        weights += width**2 * (2 * taps + 6 * sum(bigvgan["resblock_kernel_sizes"]))
    # Two layers keep a block's keys and values for both passes of each evaluation. A graph copies them in
    # and out.
    past = 2 * _EVALUATIONS * 2 * dit.get("block_size", 24) * 2 * hidden
    return Footprint(weights=weights, stream_values=_LIVE_TENSORS * _MEL_FRAMES * frame_values + 4 * past)


def _code2wav(config: Json) -> Footprint:
    hidden, width, rates = config["hidden_size"], config["decoder_dim"], config["upsample_rates"]
    weights = transformer_weights(
        config["num_hidden_layers"], hidden, config["intermediate_size"], is_gated=True
    )
    weights += hidden * (config["codebook_size"] * config["num_quantizers"] + 7 * width)
    weights += sum((8 + ratio) * hidden**2 for ratio in config["upsampling_ratios"])
    for rate in rates:
        width //= 2
        weights += width**2 * (4 * rate + 3 * 8)
    frame_values = width * math.prod([*config["upsampling_ratios"], *rates])
    return Footprint(weights=weights, stream_values=_LIVE_TENSORS * _CODEC_FRAMES * frame_values)
