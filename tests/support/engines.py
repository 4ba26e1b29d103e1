"""The thinker's engine in this process, with the logits of every step kept."""

import asyncio
import functools
import os

import torch

from tutti import catalogue, plugins
from tutti.sampling import with_defaults
from tutti.settings import ComputeSettings, ModelSettings
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.thinker_pb2 import ThinkStart
from tutti_runtime.backends import select_backend
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.sampler import NEUTRAL
from tutti_runtime.stage.clock import Clock
from tutti_thinker.grammar.compiler import GrammarCompiler
from tutti_thinker.grammar.constraint import load_vocabulary
from tutti_thinker.media.cache import MediaCache
from tutti_thinker.media.workers import Workers
from tutti_thinker.output.reply import Reply
from tutti_thinker.prompt.layout import lay_out
from tutti_thinker.prompt.media_encoder import MediaEncoder
from tutti_thinker.prompt.processor import PromptProcessor
from tutti_thinker.prompt.tokenizer import load_tokenizer

SMOL = catalogue.PRESETS["compact"].checkpoint


class WatchedReply(Reply):
    def __init__(self, *arguments):
        self.logits = []
        super().__init__(*arguments)

    def choose(self, choices, logits):
        self.logits.append(logits[0].clone())
        super().choose(choices, logits)

    def messages(self, kind):
        return [getattr(message, kind) for message in self.outbox if message.HasField(kind)]

    @property
    def tokens(self):
        return [delta.token_id for delta in self.messages("delta")]

    @property
    def text(self):
        return "".join(delta.text for delta in self.messages("delta"))

    @property
    def done(self):
        return self.messages("done")[0]


class LocalThinker:
    def __init__(self, name, backend=None, device="cpu", served=None, **settings):
        model = catalogue.resolve(str(name))
        settings.setdefault("weight_cache_dir", os.environ.get("TUTTI_WEIGHT_CACHE_DIR"))
        self.backend = backend or select_backend(ComputeSettings(device=device, **settings))
        self.family = plugins.load("families.thinker", model.model_type, "family")(
            model.files(), self.backend, served or ModelSettings()
        )
        self.tokenizer = load_tokenizer(model.files())
        self.engine = Engine(self.family, self.backend)

    def new_engine(self, **settings):
        """An empty cache under other settings, on the same weights."""
        self.backend.settings = ComputeSettings(**settings)
        self.engine = Engine(self.family, self.backend)

    @functools.cached_property
    def grammars(self):
        vocabulary = load_vocabulary(self.tokenizer, self.family.vocabulary_size, self.family.end_ids)
        return GrammarCompiler(self.tokenizer, vocabulary)

    def reply(self, prompt, *, frames=None, resume=(), takes_further=False, form=None, **sampling):
        """`form` has the fields of a Prompt that constrain the reply."""
        settings = with_defaults(Sampling(**sampling), Sampling(temperature=0), NEUTRAL)
        start = ThinkStart(
            sampling=settings,
            frames=frames,
            resume_token_ids=resume,
            takes_further=takes_further,
            prompt=form,
        )
        grammar = asyncio.run(self.grammars.compile(start.prompt))[0] if form else None
        rows = lay_out(prompt, [], self.family.timeline) if isinstance(prompt, list) else prompt
        return WatchedReply(
            rows, start, self.family, self.tokenizer, self.engine.max_model_len, Clock(), grammar
        )

    def run(self, *replies):
        run_to_rest(self.engine, *replies)
        return replies

    def answer(self, prompt, **options):
        return self.run(self.reply(prompt, **options))[0]


def run_to_rest(engine, *requests):
    for request in requests:
        engine.add(request)
    while spans := engine.schedule():
        engine.run(spans)
        for span in spans:
            engine.settle(span.sequence)


def reference_reply(model, prompt, count, **options):
    """transformers' greedy tokens, and the logits of each step."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)


def assert_same(reply, reference, tolerance=2e-4):
    tokens, logits = reference
    assert reply.tokens == tokens
    torch.testing.assert_close(torch.stack(reply.logits), logits, atol=tolerance, rtol=0)


def prompt_processor(thinker, cache_bytes=1 << 30, context=None, **item_limits):
    family, context = thinker.family, context or thinker.engine.max_model_len
    encoder = MediaEncoder(
        family.vision, family.audio, None, Workers(thinker.backend), MediaCache(cache_bytes), context
    )
    return PromptProcessor(
        thinker.tokenizer,
        family.vocabulary_size,
        context,
        encoder,
        family.timeline,
        item_limits,
        family.around_pictures,
    )
