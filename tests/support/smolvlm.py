"""SmolVLM in transformers, as the reference: its prompt, its pixels and its logits.

transformers' whole processor needs torchvision. So its own methods write the text and choose the frames, and
its Pillow processor makes the pixels. A video frame is resized once, straight to a tile.
"""

import functools
import io
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import av
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE, SmolVLMProcessor
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata

from tests.support.engines import reference_reply
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import Prompt
from tutti_runtime.families.smolvlm.tiny import save_checkpoint

KINDS = ("idefics3", "smolvlm")


class Picture(NamedTuple):
    data: bytes
    # Along the long side. 1 is Tutti's default, and None the checkpoint's, which is `detail: high`.
    tiles: int | None = 1


class Video(NamedTuple):
    data: bytes
    # At most this many, at one a second. None is the checkpoint's limit, which is `detail: high`.
    frames: int | None = None


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="tutti-smolvlm-")


@functools.cache
def tiny(kind="smolvlm"):
    return save_checkpoint(Path(_scratch().name) / kind, kind)


class Reference:
    """A conversation is a list of (role, parts), and a part is a text, a `Picture` or a `Video`."""

    def __init__(self, name):
        self._name, files = str(name), ModelFiles(str(name))
        self.tokenizer = AutoTokenizer.from_pretrained(self._name)
        self._images = Idefics3ImageProcessorPil.from_dict(files.read_json("preprocessor_config.json"))
        self._markers = SimpleNamespace(
            image_seq_len=json.loads(files.get("processor_config.json").read_text())["image_seq_len"],
            fake_image_token="<fake_token_around_image>",
            image_token="<image>",
            global_image_token="<global-img>",
        )

    @functools.cached_property
    def model(self):
        return AutoModelForImageTextToText.from_pretrained(self._name, dtype=torch.float32).eval()

    def inputs(self, turns):
        """The prompt's ids, and its pixels as [tiles, 3, side, side] or None."""
        messages = [{"role": role, "content": list(map(_content, parts))} for role, parts in turns]
        rest = self.tokenizer.apply_chat_template(
            messages, chat_template=DEFAULT_CHAT_TEMPLATE, add_generation_prompt=True, tokenize=False
        )
        text, pixels = "", []
        for item in (part for _, parts in turns for part in parts if not isinstance(part, str)):
            is_video = isinstance(item, Video)
            before, rest = rest.split("<video>" if is_video else "<image>", 1)
            expanded, tiles = self._video(item) if is_video else self._picture(item)
            text += before + expanded
            pixels.append(tiles)
        ids = self.tokenizer(text + rest, add_special_tokens=False).input_ids
        return ids, torch.cat(pixels) if pixels else None

    def reply(self, turns, count):
        """The greedy tokens, and the logits of each step."""
        ids, pixels = self.inputs(turns)
        media = {} if pixels is None else {"pixel_values": pixels[None]}
        return reference_reply(self.model, ids, count, **media)

    def _picture(self, item):
        size = (
            {"size": {"longest_edge": item.tiles * self._images.max_image_size["longest_edge"]}}
            if item.tiles
            else {}
        )
        found = self._images(
            [[Image.open(io.BytesIO(item.data))]], return_row_col_info=True, return_tensors="pt", **size
        )
        return SmolVLMProcessor.replace_image_token(self._markers, found, 0), found.pixel_values[0]

    def _video(self, item):
        with av.open(io.BytesIO(item.data)) as container:
            fps = float(container.streams.video[0].guessed_rate)
            frames = list(container.decode(video=0))
        metadata = VideoMetadata(total_num_frames=len(frames), fps=fps, duration=len(frames) / fps)
        metadata.frames_indices = SmolVLMVideoProcessor.sample_frames(None, metadata, item.frames or 64, 1)
        images = [frames[number].to_image() for number in metadata.frames_indices]
        found = self._images([images], do_resize=False, do_image_splitting=False, return_tensors="pt")
        text = SmolVLMProcessor.replace_video_token(self._markers, {"video_metadata": [metadata]}, 0)
        return text, found.pixel_values[0]


def prompt_of(turns):
    """The same conversation for Tutti. The default frames of a video must be the ones that it names."""

    def part(item):
        if isinstance(item, Picture | Video):
            options = {"detail": "DETAIL_HIGH"} if item[1] is None else {}
            modality = "MODALITY_VIDEO" if isinstance(item, Video) else "MODALITY_IMAGE"
            return {"media": {"modality": modality, "data": item.data, "options": options}}
        return {"text": item} if isinstance(item, str) else item

    return Prompt(messages=[{"role": role, "parts": list(map(part, parts))} for role, parts in turns])


def _content(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "video" if isinstance(part, Video) else "image"}
