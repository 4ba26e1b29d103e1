"""Grammars inside vLLM's workers, where the sampler needs them. The stage has compiled each before."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

from tutti.hub import ModelFiles
from tutti_thinker.grammar.constraint import Content, Grammar, Vocabulary, load_vocabulary
from tutti_thinker.prompt.tokenizer import load_tokenizer

_threads = ThreadPoolExecutor(4, "grammar")
# One for the process, since vLLM gives the sampler no way to reach its worker.
_loaded: list[Vocabulary | None] = [None]


class WorkerExtension:
    """vLLM adds these methods to its workers, and calls them between steps."""

    def tutti_load_vocabulary(self, name: str, size: int, end_ids: list[int]) -> None:
        _loaded[:] = [load_vocabulary(load_tokenizer(ModelFiles(name)), size, set(end_ids))]

    def tutti_grammar_is_ready(self, request: str, source: str, content: int) -> bool:
        return compiled(request, source, content).done()


@functools.lru_cache(maxsize=256)
def compiled(request: str, source: str, content: int) -> Future[Grammar]:
    """In a thread, so that no step waits for it. Each request has its own, which no other can spoil."""
    (vocabulary,) = _loaded
    assert vocabulary
    return _threads.submit(Grammar, vocabulary, source, Content(content))
