"""Templates render as in transformers, and are held in as tightly."""

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from tutti_thinker.prompt.jinja_sandbox import compile_template


def messages():
    return [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    "source",
    [
        "  {% for m in messages %}\n{{ m | tojson }}{{ m | tojson(indent=1) }}{% break %}\n  {% endfor %}\n",
        "{% for m in messages %}{% generation %}\n{{ loop.index }}{% endgeneration %}{% endfor %}",
        "{% set n = namespace(self=1) %}{% for m in messages %}{% set n.self = 2 %}{% endfor %}{{ n.self }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%Y') }}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    (expected,), _ = render_jinja_template([messages()], chat_template=source)
    assert compile_template(source).render(messages=messages()) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('no') }}",
        "{{ messages.clear() }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ messages.__class__.__name__ }}",
        "{{ namespace(_hidden=1) }}",
        "{% set n = namespace() %}{% set n._hidden = 1 %}",
    ],
)
def test_a_template_cannot_change_its_variables_or_reach_python(source):
    given = messages()
    with pytest.raises(TemplateError):
        compile_template(source).render(messages=given)
    assert given == messages()
