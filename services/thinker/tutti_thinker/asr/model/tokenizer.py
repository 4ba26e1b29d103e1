"""Whisper's tokenizer: text, languages and special tokens."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tutti.errors import InvalidRequestError, SetupError, quoted
from tutti.hub import ModelFiles, read_json
from tutti_thinker.asr.model.language_names import LANGUAGES, TO_LANGUAGE_CODE

# The English-only checkpoints have one token fewer, though their tokenizers list every language.
_MULTILINGUAL_SIZE = 51865
# Standard codes for languages that Whisper knows by another.
_OTHER_CODES = {"jv": "jw", "nb": "no", "fil": "tl", "iw": "he", "cmn": "zh"}
# Several times what fits in the context, so that a huge prompt costs nothing to tokenize.
_PROMPT_CHARACTERS = 8000
_INCOMPLETE = "\ufffd"


class WhisperTokenizer:
    """Text tokens come first, then `end`, the other special tokens, and last the timestamps."""

    def __init__(self, files: ModelFiles, config: dict[str, Any]) -> None:
        self._name = files.name
        self._bpe, named = _read_tokenizer(files)
        try:
            self.end = named["<|endoftext|>"]
            self.start = named["<|startoftranscript|>"]
            self._previous = named["<|startofprev|>"]
            self._transcribe = named["<|transcribe|>"]
            self._translate = named["<|translate|>"]
            self.no_timestamps = named["<|notimestamps|>"]
        except KeyError as error:
            raise SetupError(
                f"The tokenizer of {files.name} lacks Whisper's token {error}. Use the model's own tokenizer."
            ) from error
        self.no_speech = self.no_timestamps - 1  # Its name differs between checkpoints.
        self.multilingual: bool = config["vocab_size"] >= _MULTILINGUAL_SIZE
        codes = LANGUAGES if self.multilingual else ["en"]
        self.languages: dict[str, int] = {c: named[f"<|{c}|>"] for c in codes if f"<|{c}|>" in named}
        settings = config | files.read_json("generation_config.json", optional=True)
        # Brackets, music notes and the like, with which Whisper would describe sounds that are not speech.
        self.suppress_tokens = [x for x in settings.get("suppress_tokens") or () if 0 <= x < self.end]
        self.begin_suppress_tokens = [*self._encode(" "), self.end]
        self._max_prompt: int = config["max_target_positions"] // 2 - 1
        self.alignment_heads = _alignment_heads(settings)

    def language_code(self, language: str) -> str:
        """Whisper's code for "en", "en-US" or "English". Empty stays empty, and an unknown one is refused."""
        name = language.strip().lower()
        if not name:
            return ""
        code: str = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name, maxsplit=1)[0]
        code = _OTHER_CODES.get(code, code)
        if code in self.languages:
            return code
        if code in LANGUAGES:
            message = (
                f"The model {self._name} cannot hear the language {quoted(language)}. "
                "Serve a multilingual one, such as --asr-model openai/whisper-large-v3-turbo."
            )
        else:
            message = (
                f"The language {quoted(language)} is unknown. "
                "Give a code such as 'en' or 'zh', or leave it out to have it detected."
            )
        raise InvalidRequestError(message, param="language")

    def prompt_tokens(self, prompt: str) -> list[int]:
        """What goes before `start`: as much of the prompt's end as Whisper was trained to read."""
        tokens = self.text_tokens(prompt)
        return [self._previous, *tokens[-self._max_prompt :]] if tokens else []

    def text_tokens(self, transcript: str) -> tuple[int, ...]:
        """As Whisper would write it. Of a huge text, only the end."""
        text = transcript.strip()[-_PROMPT_CHARACTERS:]
        return tuple(self._encode(f" {text}")) if text else ()

    def task_tokens(self, language: str, translate: bool = False) -> list[int]:
        """What goes after `start`."""
        task = self._translate if translate and language != "en" else self._transcribe
        return (
            [self.languages[language], task, self.no_timestamps]
            if self.multilingual
            else [self.no_timestamps]
        )

    def text(self, tokens: Sequence[int]) -> str:
        # Whisper may stop in the middle of a character's bytes.
        return str(self._bpe.decode(list(tokens))).replace(_INCOMPLETE, "")

    def pieces(self, tokens: Sequence[int]) -> list[tuple[str, int]]:
        """The text in the smallest pieces that split no character, and how many tokens each takes."""
        pieces, begin = [], 0
        for end in range(1, len(tokens) + 1):
            text = self._bpe.decode(list(tokens[begin:end]))
            if not text.endswith(_INCOMPLETE) or end == len(tokens):
                pieces.append((text.replace(_INCOMPLETE, ""), end - begin))
                begin = end
        return pieces

    def _encode(self, text: str) -> list[int]:
        return list(self._bpe.encode(text.encode(errors="replace").decode()).ids)


def _alignment_heads(settings: dict[str, Any]) -> list[tuple[int, int]]:
    """The (layer, head)s whose cross-attention follows the speech. Unless listed, all in the later layers."""
    layers, heads = settings["decoder_layers"], settings["decoder_attention_heads"]
    # A distilled checkpoint may keep the list of the larger one that it came from.
    listed = [(layer, head) for layer, head in settings.get("alignment_heads") or () if layer < layers]
    return listed or list(itertools.product(range(layers // 2, layers), range(heads)))


def _read_tokenizer(files: ModelFiles) -> tuple[Tokenizer, dict[str, int]]:
    """A text-only tokenizer, so that no prompt can inject a special token; and the special ids by name."""
    if path := files.find("tokenizer.json"):
        content = read_json(path)
        vocab = content["model"]["vocab"]
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in content["model"]["merges"])
        merges = [(left, right) for left, right in pairs]
        added = {token["content"]: token["id"] for token in content["added_tokens"]}
    else:  # Many fine-tuned checkpoints have only the older files.
        vocab, merges = models.BPE.read_file(str(files.get("vocab.json")), str(files.get("merges.txt")))
        added = files.read_json("added_tokens.json")
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, {name: token for name, token in vocab.items() if name.startswith("<|")} | added
