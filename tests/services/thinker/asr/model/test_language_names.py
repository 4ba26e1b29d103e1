from transformers.models.whisper import tokenization_whisper as stock

from tutti_thinker.asr.model.language_names import LANGUAGES, TO_LANGUAGE_CODE


def test_the_languages_are_those_of_transformers():
    assert (list(stock.LANGUAGES), stock.TO_LANGUAGE_CODE) == (LANGUAGES, TO_LANGUAGE_CODE)
