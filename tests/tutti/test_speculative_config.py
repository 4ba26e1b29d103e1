import json

import pytest

from tutti.flags import pop_keywords
from tutti.settings import ComputeSettings
from tutti.speculative_config import SpeculativeConfig, read_speculative_config


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"method": "ngram", "num_speculative_tokens": 3}, SpeculativeConfig(num_speculative_tokens=3)),
        ({"model": "[ngram]", "prompt_lookup_max": 4}, SpeculativeConfig("ngram", "", 7, 4, 4)),
        ({"prompt_lookup_max": 4, "prompt_lookup_min": 2}, SpeculativeConfig("ngram", "", 7, 2, 4)),
        ({"model": "a/b", "method": None}, SpeculativeConfig("draft_model", "a/b")),
    ],
)
def test_vllms_forms(given, read):
    assert read_speculative_config(json.dumps(given)) == read


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ngram", "none or a JSON object"),
        ('{"method": "eagle3", "model": "a/b"}', 'not "eagle3"'),
        ('{"draft_tensor_parallel_size": 1}', "must not have draft_tensor_parallel_size"),
        ('{"method": "draft_model"}', "must have a model"),
        ('{"method": "ngram", "model": "a/b"}', "none with ngram"),
        ('{"model": 3}', "a hub name"),
        ('{"num_speculative_tokens": 0}', "from 1 to 31"),
        ('{"num_speculative_tokens": true}', "from 1 to 31"),
        ('{"prompt_lookup_min": 3, "prompt_lookup_max": 2}', "at most its prompt_lookup_max"),
        ('{"model": "a/b", "prompt_lookup_max": 2}', "only with ngram"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(text, words):
    with pytest.raises(ValueError, match=words):
        read_speculative_config(text)


def test_python_may_give_a_dict_as_it_does_to_vllm():
    given = pop_keywords({"speculative_config": {"model": "a/b", "method": None}}, ComputeSettings)
    assert read_speculative_config(given["speculative_config"]) == SpeculativeConfig("draft_model", "a/b")
