"""The JSON files of tiny Qwen checkpoints, with the same keys as the published ones."""

from typing import Any

from tutti_runtime.tiny.tokenizer import token_ids

Json = dict[str, Any]

CONTEXT = 8192
VOCABULARY = 320
# Like the real ones, Qwen2.5-Omni's text tokens for speech have embeddings but are unknown to the tokenizer.
QWEN2_5_VOICES = {"Ethan": 314, "Chelsie": 315}

_QWEN2_5_VISION: Json = {
    "depth": 2,
    "hidden_act": "silu",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 2,
    "in_chans": 3,
    "out_hidden_size": 32,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "spatial_patch_size": 14,
    "temporal_patch_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": [1],
}
_AUDIO: Json = {
    "activation_function": "gelu",
    "d_model": 16,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "encoder_layers": 1,
    "max_source_positions": 1500,
    "num_mel_bins": 128,
    "output_dim": 32,
    "scale_embedding": False,
}
_EXPERTS: Json = {
    "attention_bias": False,
    "decoder_sparse_step": 1,
    "head_dim": 16,
    "mlp_only_layers": [],
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": None,
}


def _decoder(vocabulary: int, width: int, layers: int, rope_scaling: Json | None) -> Json:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "hidden_act": "silu",
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        # Far below the real 1e6: with eight frequencies, the last axis would hardly rotate.
        "rope_theta": 100.0,
        "rope_scaling": rope_scaling,
        "sliding_window": 32768,
        "use_sliding_window": False,
    }


def _sections(*sizes: int, **more: bool) -> Json:
    return {"mrope_section": list(sizes), "rope_type": "default", "type": "default"} | more


def _marker_ids(ids: dict[str, int], suffix: str) -> Json:
    found = {f"{medium}_token_{suffix}": ids.get(f"{medium}_token") for medium in ("audio", "image", "video")}
    for medium in ("audio", "vision"):
        found[f"{medium}_start_token_id"] = ids.get(f"{medium}_bos_token")
        found[f"{medium}_end_token_id"] = ids.get(f"{medium}_eos_token")
    return {field: number for field, number in found.items() if number is not None}


def _qwen2_5_vl(ids: dict[str, int]) -> Json:
    return {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|im_end|>"],
        **_marker_ids(ids, "id"),
        **_decoder(VOCABULARY, 32, 2, {"type": "mrope", "mrope_section": [2, 3, 3]}),
        "tie_word_embeddings": False,
        "vision_config": _QWEN2_5_VISION | {"tokens_per_second": 2},
    }


def _qwen2_5_omni(ids: dict[str, int]) -> Json:
    media = _marker_ids(ids, "index") | {"position_id_per_seconds": 25, "seconds_per_chunk": 2}
    thinker: Json = {
        "model_type": "qwen2_5_omni_thinker",
        "bos_token_id": ids["<|im_start|>"],
        "eos_token_id": ids["<|im_end|>"],
        "pad_token_id": ids["<|endoftext|>"],
        "user_token_id": ids["user"],
        "audio_config": _AUDIO | {"model_type": "qwen2_5_omni_audio_encoder", "n_window": 100},
        "vision_config": _QWEN2_5_VISION
        | {"model_type": "qwen2_5_omni_vision_encoder", "tokens_per_second": 25},
        "text_config": _decoder(VOCABULARY, 32, 2, _sections(2, 3, 3)) | {"model_type": "qwen2_5_omni_text"},
    }
    talker = _decoder(80, 24, 2, _sections(3, 3, 2)) | {
        "model_type": "qwen2_5_omni_talker",
        "embedding_size": 32,
        "head_dim": 16,
        "spatial_merge_size": 2,
        "tts_codec_pad_token_id": 76,
        "tts_codec_start_token_id": 77,
        "tts_codec_end_token_id": 78,
        "tts_codec_mask_token_id": 79,
        "tts_text_pad_token_id": 310,
        "tts_text_start_token_id": 311,
        "tts_text_end_token_id": 312,
    }
    dit = {
        "model_type": "qwen2_5_omni_dit",
        "emb_dim": 16,
        "enc_attention_channels": 4,
        "enc_channels": [8, 8, 8, 8, 24],
        "enc_dim": 8,
        "enc_emb_dim": 8,
        "enc_se_channels": 4,
        "ff_mult": 2,
        "head_dim": 16,
        "mel_dim": 16,
        "num_embeds": 80,
        "repeats": 2,
        # The published files leave these five to transformers' defaults.
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 3,
        "look_ahead_layers": [1],
        "look_backward_layers": [0, 2],
    }
    bigvgan = {
        "model_type": "qwen2_5_omni_bigvgan",
        "mel_dim": 16,
        "resblock_dilation_sizes": [[1, 3, 5]],
        "resblock_kernel_sizes": [3],
        "upsample_initial_channel": 64,
        "upsample_kernel_sizes": [11, 7, 4, 4, 4, 4],
        "upsample_rates": [5, 3, 2, 2, 2, 2],
    }
    return {
        "architectures": ["Qwen2_5OmniModel"],
        "enable_audio_output": True,
        "enable_talker": True,
        "thinker_config": thinker | media,
        "talker_config": talker | media,
        "token2wav_config": {
            "model_type": "qwen2_5_omni_token2wav",
            "dit_config": dit,
            "bigvgan_config": bigvgan,
        },
    }


def _qwen3_omni(ids: dict[str, int]) -> Json:
    media = _marker_ids(ids, "id") | {"position_id_per_seconds": 13, "seconds_per_chunk": 2}
    vision: Json = {
        "model_type": "qwen3_omni_moe_vision_encoder",
        "deepstack_visual_indexes": [0, 1],
        "depth": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 16,
        "in_channels": 3,
        "intermediate_size": 32,
        "num_heads": 2,
        # The published files leave this to transformers' default.
        "num_position_embeddings": 16,
        "out_hidden_size": 32,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    audio = _AUDIO | {
        "model_type": "qwen3_omni_moe_audio_encoder",
        "conv_chunksize": 500,
        "downsample_hidden_size": 8,
        "n_window": 50,
        "n_window_infer": 800,
    }
    thinker: Json = {
        "model_type": "qwen3_omni_moe_thinker",
        "user_token_id": ids["user"],
        "audio_config": audio,
        "vision_config": vision,
        "text_config": _decoder(
            VOCABULARY, 32, 4, _sections(4, 2, 2, interleaved=True, mrope_interleaved=True)
        )
        | _EXPERTS
        | {"model_type": "qwen3_omni_moe_text", "shared_expert_intermediate_size": 0, "use_qk_norm": True},
    }
    talker: Json = {
        "model_type": "qwen3_omni_moe_talker",
        "accept_hidden_layer": 3,
        "codec_pad_id": 164,
        "codec_bos_id": 165,
        "codec_eos_token_id": 166,
        "codec_nothink_id": 171,
        "codec_think_bos_id": 172,
        "codec_think_eos_id": 173,
        "num_code_groups": 4,
        "spatial_merge_size": 2,
        "speaker_id": {"chelsie": 317, "ethan": 318, "aiden": 319},
        "thinker_hidden_size": 32,
        "text_config": _decoder(64 + 1024, 24, 2, _sections(4, 2, 2, interleaved=True))
        | _EXPERTS
        | {"model_type": "qwen3_omni_moe_talker_text", "shared_expert_intermediate_size": 20},
        "code_predictor_config": _decoder(64, 24, 2, None)
        | {
            "model_type": "qwen3_omni_moe_talker_code_predictor",
            "attention_bias": False,
            "head_dim": 16,
            "num_code_groups": 4,
            "sliding_window": None,
        },
    }
    code2wav = {
        "attention_bias": False,
        "codebook_size": 64,
        "decoder_dim": 32,
        "hidden_act": "silu",
        "hidden_size": 16,
        "intermediate_size": 32,
        "layer_scale_initial_scale": 0.01,
        "max_position_embeddings": 8000,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "num_quantizers": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "sliding_window": 8,
        "upsample_rates": [8, 5, 4, 3],
        "upsampling_ratios": [2, 2],
    }
    return {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "enable_audio_output": True,
        "im_start_token_id": ids["<|im_start|>"],
        "im_end_token_id": ids["<|im_end|>"],
        **{f"{role}_token_id": ids[role] for role in ("system", "user", "assistant")},
        "tts_pad_token_id": ids["<tts_pad>"],
        "tts_bos_token_id": ids["<tts_text_bos>"],
        "tts_eos_token_id": ids["<tts_text_eod>"],
        "thinker_config": thinker | media,
        "talker_config": talker
        | {field: value for field, value in media.items() if "vision_end" not in field},
        "code2wav_config": code2wav,
    }


def merged(base: Json, overrides: Json) -> Json:
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and base.get(key) else value
        for key, value in overrides.items()
    }


def model_config(kind: str, overrides: Json | None = None) -> Json:
    build = {"qwen2_5_vl": _qwen2_5_vl, "qwen2_5_omni": _qwen2_5_omni, "qwen3_omni_moe": _qwen3_omni}[kind]
    config = merged({"model_type": kind} | build(token_ids(kind)), overrides or {})
    if kind == "qwen3_omni_moe" and not config["enable_audio_output"]:
        # As in Thinking and Captioner.
        config = {key: x for key, x in config.items() if not key.startswith(("talker", "code2wav", "tts"))}
    return merged(_unread_fields(config), config)


def _unread_fields(config: Json) -> Json:
    """Aliases and unused keys that the published files contain, and that a loader must accept."""
    if "thinker_config" not in config:
        return {}
    audio: Json = {"num_hidden_layers": config["thinker_config"]["audio_config"]["encoder_layers"]}
    if config["model_type"] == "qwen3_omni_moe":
        tied = {"tie_word_embeddings": True}
        vision = {"apply_vit_abs_pos_embed": True, "image_size": 768, "in_chans": 3, "tokens_per_second": 2}
        fields = {"thinker_config": {"audio_config": audio | tied, "vision_config": vision | tied}}
        code2wav = {"model_type": "", "codebook_dim": 512, "semantic_codebook_size": 4096}
        return fields | ({"code2wav_config": code2wav} if "code2wav_config" in config else {})
    vision = {"embed_dim": config["thinker_config"]["vision_config"]["hidden_size"], "in_channels": 3}
    dit = config["token2wav_config"]["dit_config"]
    names = {"dim": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}
    return {
        "thinker_config": {"audio_config": audio, "vision_config": vision},
        "token2wav_config": {
            "dit_config": {old: dit[new] for old, new in names.items()} | {"enc_lin_neurons": 192},
            "bigvgan_config": {"use_bias_at_final": False},
        },
    }


def generation_config(kind: str) -> Json:
    """Neither omni model names an end token here."""
    ids = token_ids(kind)
    configs: dict[str, Json] = {
        "qwen2_5_vl": {
            "bos_token_id": ids["<|endoftext|>"],
            "pad_token_id": ids["<|endoftext|>"],
            "eos_token_id": [ids["<|im_end|>"], ids["<|endoftext|>"]],
        },
        "qwen2_5_omni": {"_from_model_config": True},
        "qwen3_omni_moe": {
            "talker_max_new_tokens": 4096,
            "talker_repetition_penalty": 1.05,
            "talker_temperature": 0.9,
            "talker_top_k": 50,
            "talker_top_p": 1.0,
        },
    }
    return configs[kind]


def preprocessor_config(kind: str) -> Json:
    pictures: Json = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "min_pixels": 3136,
        "max_pixels": 12845056,
        "merge_size": 2,
        "patch_size": 14,
        "temporal_patch_size": 2,
    }
    sound: Json = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "dither": 0.0,
        "feature_size": 128,
        "hop_length": 160,
        "n_fft": 400,
        "n_samples": 4800000,
        "nb_max_frames": 30000,
        "padding_side": "right",
        "padding_value": 0.0,
        "return_attention_mask": True,
        "sampling_rate": 16000,
    }
    return {
        "qwen2_5_vl": pictures | {"processor_class": "Qwen2_5_VLProcessor"},
        "qwen2_5_omni": pictures | sound | {"processor_class": "Qwen2_5OmniProcessor", "chunk_length": 300},
        "qwen3_omni_moe": pictures
        | sound
        | {"processor_class": "Qwen3OmniMoeProcessor", "patch_size": 16}
        | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }[kind]
