"""The tokenizer that a GGUF file describes, which gives the same ids as llama.cpp.

transformers' converter lacks SmolLM's and DeepSeek's splitting, and drops DeepSeek's special tokens.
"""

import logging

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from tutti.errors import SetupError, quoted
from tutti.gguf.header import Header, Strings
from tutti_thinker.prompt.chat_template import NamedTokens

logger = logging.getLogger(__name__)

_KEY = "tokenizer.ggml"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_SPECIAL, TokenType.USER_DEFINED)
_TEMPLATE_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file names one end token, though its model may have several. llama.cpp too knows the others by their text.
_END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<|EOT|>", "<｜end▁of▁sentence｜>"),
)

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+| ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"
)
_LLAMA3, _TEKKEN = ("llama3", "llama-v3", "llama-bpe", "falcon3"), ("tekken", "pixtral")
# For the values of tokenizer.ggml.pre: the patterns that split a text into words, one after another.
_SPLITS: dict[tuple[str, ...], tuple[str, ...]] = {
    (*_LLAMA3, "smaug-bpe", "dbrx"): (rf"{_WORDS}|\p{{N}}{{1,3}}|{_SPACES}",),
    ("qwen2", "deepseek-r1-qwen", "megrez"): (rf"{_WORDS}|\p{{N}}|{_SPACES}",),
    _TEKKEN: (rf"{_CASED_WORDS}|\p{{N}}|{_SPACES}",),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): (r"\p{N}", _GPT2),
    ("gpt-2", "mpt", "olmo"): (_GPT2,),
    ("deepseek-coder",): (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
    ("default",): (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
}


class GgufVocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tokens = header.get(f"{_KEY}.tokens", Strings).decode()
        self._types = self._per_token("token_type", TokenType.NORMAL)
        # Unused tokens only pad the table of embeddings, so they get no text.
        self._ids = {text: n for n, text in enumerate(self._tokens) if self._types[n] != TokenType.UNUSED}
        ends = (*_END_TOKENS, *self._named("eos", "eot", "eom").values())
        self.end_ids = {self._ids[text] for text in ends if text in self._ids}
        self.template = header.get("tokenizer.chat_template", str, "") or None
        self.tokenizer = self._build()
        self.tokenizer.add_tokens(self._added_tokens())
        names = {_TEMPLATE_TOKENS[role]: text for role, text in self._named(*_TEMPLATE_TOKENS).items()}
        self.for_template = NamedTokens(self.tokenizer, names)

    def _build(self) -> Tokenizer:
        header, kind = self._header, self._header.get(f"{_KEY}.model", str)
        if kind not in ("gpt2", "llama"):
            raise header.error(
                f"has {quoted(kind)} in {_KEY}.model", "Tutti has 'gpt2' and 'llama' tokenizers."
            )
        pre = header.get(f"{_KEY}.pre", str, "default")
        try:
            tokenizer = self._byte_level(pre) if kind == "gpt2" else self._sentencepiece()
        except SetupError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower.
            fault = f"has {_KEY}.merges that do not fit its {_KEY}.tokens ({quoted(str(error), 100)})"
            raise header.error(fault) from error
        usual = kind == "llama" or pre in (*_LLAMA3, *_TEKKEN)
        if header.get(f"{_KEY}.add_bos_token", bool, usual) and (bos := self._named("bos").get("bos")):
            first = {"id": "bos", "ids": [self._tokens.index(bos)], "tokens": [bos]}
            tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[first])
        return tokenizer

    def _byte_level(self, pre: str) -> Tokenizer:
        header = self._header
        patterns = next((patterns for names, patterns in _SPLITS.items() if pre in names), None)
        if patterns is None:
            known = ", ".join(sorted(name for names in _SPLITS for name in names))
            remedy = f"Serve its safetensors edition, or a model with one of these: {known}."
            raise header.error(f"has the unknown pre-tokenizer {quoted(pre)} in {_KEY}.pre", remedy)
        if pre == "default":
            logger.warning("%s names no %s.pre, so its text may be split wrongly", header.title, _KEY)
        merges = [merge.partition(" ")[::2] for merge in header.get(f"{_KEY}.merges", Strings).decode()]
        tokenizer = Tokenizer(BPE(self._ids, merges, ignore_merges=pre in (*_LLAMA3, *_TEKKEN)))
        if header.get(f"{_KEY}.normalizer.nfc", bool, False):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        from transformers.tokenization_utils_base import generate_merges  # Slow to import.

        scores = self._per_token("scores", 0)
        ordinary = {text: n for text, n in self._ids.items() if self._types[n] == TokenType.NORMAL}
        merges = generate_merges(ordinary, {text: scores[n] for text, n in ordinary.items()})
        unknown = self._named("unknown").get("unknown")
        tokenizer = Tokenizer(BPE(self._ids, merges, unk_token=unknown, byte_fallback=True))
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
        decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._header.get(f"{_KEY}.add_space_prefix", bool, True):
            encoding, decoding = [normalizers.Prepend("▁"), *encoding], [*decoding, decoders.Strip(" ", 1)]
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return tokenizer

    def _added_tokens(self) -> list[AddedToken]:
        """Some converters marked an end token as an ordinary one."""
        return [
            AddedToken(self._tokens[n], normalized=False, special=kind in _SPECIAL or n in self.end_ids)
            for n, kind in enumerate(self._types)
            if kind in _ADDED or n in self.end_ids
        ]

    def _per_token(self, name: str, default: int) -> list[int]:
        key, count = f"{_KEY}.{name}", len(self._tokens)
        if key not in self._header.keys:
            return [default] * count
        if len(values := self._header.get(key, memoryview)) != count:
            raise self._header.error(f"has {len(values)} values in {key}, but {count} tokens")
        return values.tolist()

    def _named(self, *roles: str) -> dict[str, str]:
        """The text of each role's token, where the file has one."""
        ids = {role: self._header.get(f"{_KEY}.{role}_token_id", int, -1) for role in roles}
        return {role: self._tokens[n] for role, n in ids.items() if 0 <= n < len(self._tokens)}
