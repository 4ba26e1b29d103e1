"""The published models' sizes, as overrides of the tiny configurations. Text ids stay the tiny ones."""

from tutti_runtime.families.qwen_omni.tiny_configs import merged

_AUDIO = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120, "encoder_layers": 32}
_QWEN2_5_VISION = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


def _decoder(vocabulary, layers, width, heads, kv_heads, mlp, sections=None):
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "rope_scaling": sections and {"mrope_section": sections},
    }


def _experts(width, chosen):
    return {
        "head_dim": 128,
        "num_experts": 128,
        "moe_intermediate_size": width,
        "num_experts_per_tok": chosen,
    }


_TEXT_7B = _decoder(152064, 28, 3584, 28, 4, 18944, [16, 24, 24])
_TEXT_3B = _decoder(151936, 36, 2048, 16, 2, 11008, [16, 24, 24])
_TOKEN2WAV = {
    "dit_config": {
        "emb_dim": 512,
        "enc_attention_channels": 64,
        "enc_channels": [256, 256, 256, 256, 768],
        "enc_dim": 128,
        "enc_emb_dim": 192,
        "enc_se_channels": 64,
        "head_dim": 64,
        "hidden_size": 1024,
        "look_ahead_layers": [10],
        "look_backward_layers": [0, 20],
        "mel_dim": 80,
        "num_attention_heads": 16,
        "num_embeds": 8193,
        "num_hidden_layers": 22,
    },
    "bigvgan_config": {
        "mel_dim": 80,
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "resblock_kernel_sizes": [3, 7, 11],
        "upsample_initial_channel": 1536,
    },
}


def _qwen2_5_omni(text, talker):
    width = text["hidden_size"]
    codes = {"pad": 8292, "start": 8293, "end": 8294, "mask": 8296}
    return {
        "thinker_config": {
            "text_config": text,
            "audio_config": _AUDIO | {"output_dim": width},
            "vision_config": _QWEN2_5_VISION | {"out_hidden_size": width},
        },
        "talker_config": talker
        | {"embedding_size": width}
        | {f"tts_codec_{name}_token_id": code for name, code in codes.items()},
        "token2wav_config": _TOKEN2WAV,
    }


_QWEN3_OMNI = {
    "thinker_config": {
        "text_config": _decoder(152064, 48, 2048, 32, 4, 768, [24, 20, 20]) | _experts(768, 8),
        "audio_config": _AUDIO | {"downsample_hidden_size": 480, "output_dim": 2048},
        "vision_config": {
            "deepstack_visual_indexes": [8, 16, 24],
            "depth": 27,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "num_position_embeddings": 2304,
            "out_hidden_size": 2048,
        },
    },
    "talker_config": {
        "accept_hidden_layer": 24,
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "codec_eos_token_id": 2150,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
        "num_code_groups": 16,
        "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
        "thinker_hidden_size": 2048,
        "text_config": _decoder(3072, 20, 1024, 16, 2, 2048, [24, 20, 20])
        | _experts(384, 6)
        | {"shared_expert_intermediate_size": 768},
        "code_predictor_config": _decoder(2048, 5, 1024, 16, 8, 3072)
        | {"head_dim": 128, "num_code_groups": 16},
    },
    "code2wav_config": {
        "codebook_size": 2048,
        "decoder_dim": 1536,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_hidden_layers": 8,
        "num_key_value_heads": 16,
        "num_quantizers": 16,
        "sliding_window": 72,
    },
}

# Each model's kind, and its overrides.
PUBLISHED = {
    "Qwen2.5-VL-7B-Instruct": (
        "qwen2_5_vl",
        _TEXT_7B | {"vision_config": _QWEN2_5_VISION | {"out_hidden_size": 3584}},
    ),
    "Qwen2.5-VL-3B-Instruct": (
        "qwen2_5_vl",
        _TEXT_3B
        | {"vision_config": _QWEN2_5_VISION | {"out_hidden_size": 2048}, "tie_word_embeddings": True},
    ),
    "Qwen2.5-Omni-7B": (
        "qwen2_5_omni",
        _qwen2_5_omni(_TEXT_7B, _decoder(8448, 24, 896, 12, 4, 18944, [16, 24, 24]) | {"head_dim": 128}),
    ),
    "Qwen2.5-Omni-3B": (
        "qwen2_5_omni",
        _qwen2_5_omni(_TEXT_3B, _decoder(8448, 24, 896, 14, 2, 4864, [16, 16, 0]) | {"head_dim": 64}),
    ),
    "Qwen3-Omni-30B-A3B-Instruct": ("qwen3_omni_moe", _QWEN3_OMNI),
    "Qwen3-Omni-30B-A3B-Captioner": ("qwen3_omni_moe", merged(_QWEN3_OMNI, {"enable_audio_output": False})),
}
