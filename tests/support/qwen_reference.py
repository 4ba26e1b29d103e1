"""What transformers makes of a conversation: ids, positions, logits, tokens and speech codes.

A conversation is a list of (role, parts), where a part is a text or a `File`. Sounds must be 16-bit mono at
16 kHz, and videos must need no resizing, as those of qwen_media.py. vocoders.py turns codes into sound.
"""

import dataclasses
import functools
import io
import json
import types

import av
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from tests.support.qwen import reference_model, tiny
from tutti_thinker.families.qwen3_omni import Qwen3OmniThinker

SPEECH_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory "
    "and visual inputs, as well as generating text and speech."
)


@dataclasses.dataclass(frozen=True)
class File:
    medium: str  # "image", "audio" or "video"
    data: bytes = dataclasses.field(repr=False)
    with_sound: bool = False


class _Videos:
    """Stands in for transformers' video processor, which needs torchvision."""

    merge_size = temporal_patch_size = 2

    def __init__(self, pictures):
        self._pictures = pictures

    def __call__(self, videos, fps, **_):
        rows, grids = zip(*map(self._patches, videos), strict=True)
        return {
            "pixel_values_videos": torch.cat(rows),
            "video_grid_thw": torch.tensor(grids),
            "video_metadata": [types.SimpleNamespace(sampled_fps=fps)] * len(videos),
        }

    def _patches(self, frames):
        """The picture processor gives each frame as a pair with itself. A video pairs neighbours instead."""
        done = self._pictures(list(frames), do_resize=False, return_tensors="pt")
        _, height, width = done["image_grid_thw"][0].tolist()
        alone = done["pixel_values"].view(len(frames), height * width, 3, 2, -1)[:, :, :, 0]
        pairs = torch.stack([alone[0::2], alone[1::2]], dim=3)
        return pairs.flatten(2).flatten(0, 1), (len(pairs), height, width)


class _Sounds(transformers.WhisperFeatureExtractor):
    """Takes each sound alone. Padded to the longest, a sound's last frames would depend on its neighbours."""

    def __call__(self, sounds, **options):
        extract = super().__call__
        alone = [extract([sound], **options | {"return_tensors": "pt"}) for sound in sounds]
        longest = max(each["attention_mask"].shape[1] for each in alone)
        return {
            name: torch.cat([F.pad(each[name], (0, longest - each[name].shape[-1])) for each in alone])
            for name in ("input_features", "attention_mask")
        }


def load_processor(folder):
    name = json.loads((folder / "preprocessor_config.json").read_text())["processor_class"]

    class Processor(getattr(transformers, name)):
        def check_argument_for_proper_class(self, *_):
            """Lets the stand-in through."""

    pictures = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    parts = {
        "image_processor": pictures,
        "video_processor": _Videos(pictures),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder, padding_side="left"),
        "chat_template": json.loads((folder / "chat_template.json").read_text())["chat_template"],
    }
    if "Omni" in name:
        parts["feature_extractor"] = _Sounds.from_pretrained(folder)
    return Processor(**parts)


@functools.cache
def processor(kind):
    return load_processor(tiny(kind))


def _samples(data):
    with av.open(io.BytesIO(data)) as file:
        resampler = av.AudioResampler("flt", "mono", 16_000)
        frames = [each for frame in (*file.decode(audio=0), None) for each in resampler.resample(frame)]
        return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def _frames(data):
    """The frames that the models' authors take, two a second, and the rate that this comes to."""
    with av.open(io.BytesIO(data)) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        seconds = float(len(frames) / file.streams.video[0].average_rate)
    count = int(min(max(2 * seconds, 4), 768, len(frames))) // 2 * 2
    return frames[torch.linspace(0, len(frames) - 1, count).round().long().numpy()], count / seconds


def _text(kind, conversation):
    def content(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": part.medium}

    messages = [{"role": role, "content": list(map(content, parts))} for role, parts in conversation]
    return processor(kind).tokenizer.apply_chat_template(
        messages, chat_template=processor(kind).chat_template, add_generation_prompt=True, tokenize=False
    )


def spoken(kind, conversation):
    """The conversation that a spoken reply is written for."""
    (role, parts), *rest = conversation
    if role != "system":
        prompt = SPEECH_PROMPT if kind == "qwen2_5_omni" else Qwen3OmniThinker.speech_system_prompt
        return [("system", [prompt]), *conversation]
    if kind == "qwen2_5_omni":
        return [("system", [SPEECH_PROMPT]), ("user", [*parts, "\n\n", *rest[0][1]]), *rest[1:]]
    return [("system", [f"{''.join(parts)}\n\n{Qwen3OmniThinker.speech_system_addition}"]), *rest]


def inputs(kind, conversation, speech=False):
    """The arguments of the thinker's `generate`."""
    if speech:
        conversation = spoken(kind, conversation)
    files = [part for _, parts in conversation for part in parts if isinstance(part, File)]
    pictures = [Image.open(io.BytesIO(file.data)) for file in files if file.medium == "image"]
    videos = [file for file in files if file.medium == "video"]
    heard = [file for file in files if file.medium == "audio" or file.with_sound]
    clips = [_frames(file.data) for file in videos]
    options = {"images": pictures or None, "videos": [frames for frames, _ in clips] or None}
    with_sound = any(file.with_sound for file in videos)
    if heard:
        options["audio"] = [_samples(file.data) for file in heard]
    if videos:
        # transformers takes one rate, and one choice about sound, for all the videos of a prompt.
        ((rate, _),) = {(rate, file.with_sound) for (_, rate), file in zip(clips, videos, strict=True)}
        options["videos_kwargs"] = {"fps": rate}
    if with_sound:
        sources = [videos.index(file) if file.with_sound else None for file in heard]
        options |= {"load_audio_from_video": True, "audio_from_video_indices": sources}
    found = dict(processor(kind)(text=[_text(kind, conversation)], return_tensors="pt", **options))
    found.pop("num_audio_tokens", None)
    return found if kind == "qwen2_5_vl" else found | {"use_audio_in_video": with_sound}


def positions(kind, arguments):
    """[tokens, 3] for what `inputs` gave."""
    model = reference_model(kind)
    names = ("input_ids", "image_grid_thw", "video_grid_thw", "attention_mask")
    if kind == "qwen2_5_vl":
        return model.model.get_rope_index(**arguments)[0][:, 0].T
    mask = arguments.get("feature_attention_mask")
    found, _ = model.thinker.model.get_rope_index(
        **{name: arguments.get(name) for name in names},
        use_audio_in_video=arguments["use_audio_in_video"],
        audio_seqlens=None if mask is None else mask.sum(1),
        second_per_grids=arguments.get("video_second_per_grid"),
    )
    return found[:, 0].T


def write(kind, arguments, tokens):
    """A greedy reply: its tokens, and the logits [tokens, vocabulary] that each was chosen from."""
    model = reference_model(kind)
    output = getattr(model, "thinker", model).generate(
        **arguments, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return output.sequences[0, arguments["input_ids"].shape[1] :].tolist(), torch.cat(output.logits)


def speech_options(model, tokens, steps):
    """Makes `generate` speak `tokens` tokens in at most `steps` codec frames.

    transformers never speaks the last token, and Qwen3-Omni's last step gives no frame.
    """
    options = {"thinker_max_new_tokens": tokens + 1, "thinker_do_sample": False, "talker_do_sample": False}
    if model.config.model_type == "qwen3_omni_moe":
        return options | {"talker_max_new_tokens": steps + 1}
    ends = [model.talker.codec_pad_token, model.talker.codec_eos_token]
    return options | {"talker_max_new_tokens": steps, "talker_eos_token_id": ends}


class _Spoken(Exception):
    """Carries the talker's codes out of `generate`, which gives only sound."""


def codes(model, **options):
    """Runs `generate` up to its vocoder. Gives the vocoder's input."""

    def stop(_vocoder, arguments):
        raise _Spoken(arguments[0])

    with vocoder(model).register_forward_pre_hook(stop):
        try:
            model.generate(**options)
        except _Spoken as spoken:
            return spoken.args[0]
    raise AssertionError("generate never called the vocoder")


def vocoder(model):
    return model.token2wav if model.config.model_type == "qwen2_5_omni" else model.code2wav


def speak(kind, arguments, tokens, steps, voice=None, **options):
    """The greedy talker's codec frames for a greedy reply of `tokens` tokens."""
    model = reference_model(kind)
    # Qwen2.5-Omni hands its talker whatever is not addressed to the thinker, and pixels are refused there.
    arguments = {"thinker_" * name.startswith("pixel") + name: value for name, value in arguments.items()}
    if kind == "qwen3_omni_moe":
        arguments["talker_use_audio_in_video"] = arguments["use_audio_in_video"]
    if voice:
        arguments["speaker"] = voice.title()
    found = codes(model, **arguments | speech_options(model, tokens, steps) | options)[0]
    return torch.atleast_2d(found).T.tolist()
