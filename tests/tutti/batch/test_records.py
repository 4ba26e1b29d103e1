import csv
import io
import json

import pytest

from tutti.batch.records import read_records
from tutti.errors import TuttiError

ROWS = [
    {"id": "007", "prompt": 'Say "hi", twice;\nthen 停.', "max_tokens": 5, "temperature": 0.5},
    {"id": "008", "prompt": "Why?", "max_tokens": None, "temperature": None},
]


def records(tmp_path, text, name="input", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return list(read_records(tmp_path / name))


def values(*arguments):
    return [value for _, value in records(*arguments)]


def as_table(delimiter=",", **options):
    writer = csv.DictWriter(text := io.StringIO(), ROWS[0], delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


@pytest.mark.parametrize("name", ["input.csv", "input.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        as_table(),
        as_table("\t"),
        as_table("|", quoting=csv.QUOTE_ALL),
        as_table(";").replace("0.5", "0,5"),
        "sep=;\r\n" + as_table(";"),
        "My questions,,,\n\n" + as_table() + ",,,\n\n",
        as_table().replace("max_tokens,temperature", " Max Tokens, Temperature"),
        as_table().replace("008", "id,prompt,max_tokens,temperature\n008"),
        as_table().replace("Why?,,", "Why?"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"version": 1, "data": ROWS}, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
    ],
    ids=range(14),
)
def test_each_format_gives_the_same_rows(tmp_path, text, name, encoding):
    assert values(tmp_path, text, name, encoding) == ROWS


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Title\n\n" + as_table(), [4, 6]),
        ("\n" + json.dumps(ROWS, indent=2), [3, 9]),
        (json.dumps({"data": ROWS}, indent=2), [3, 9]),
    ],
)
def test_a_row_has_the_line_where_it_starts(tmp_path, text, lines):
    assert [line for line, _ in records(tmp_path, text)] == lines


@pytest.mark.parametrize("name", ["input.txt", "input.csv"])
def test_prompts_with_commas_and_brackets_stay_prompts(tmp_path, name):
    prompts = ['["a" or "b"] Which, and why?', "Define these words: table, index", "Hi", "One, two, three"]
    assert values(tmp_path, "\n".join(prompts), name) == prompts


def test_a_word_that_could_name_a_column_is_a_prompt_in_a_text_file(tmp_path):
    prompts = ["Translate: answer, question, reply", "question", "Hello"]
    assert values(tmp_path, "\n".join(prompts), "input.txt") == prompts


@pytest.mark.parametrize(
    ("cell", "value"),
    [("1,200", 1200), ("1.200", 1200), ("1\xa0200", 1200), ("12.0", 12), ("1.000", "1.000")],
)
def test_a_count_as_a_spreadsheet_writes_it(tmp_path, cell, value):
    (row,) = values(tmp_path, f"prompt;max_tokens\nHi;{cell}\n")
    assert repr(row["max_tokens"]) == repr(value)


def test_a_table_of_one_column(tmp_path):
    assert values(tmp_path, 'prompt\nOne, two\n"Say ""hi"""\n') == [
        {"prompt": "One, two"},
        {"prompt": 'Say "hi"'},
    ]


def test_an_array_of_prompts_on_one_line(tmp_path):
    assert values(tmp_path, '["One", "Two"]') == ["One", "Two"]


def test_a_tsv_file_may_leave_its_quotes_unescaped(tmp_path):
    assert values(tmp_path, 'id\tprompt\n1\t"Hi" means what?\n') == [
        {"id": "1", "prompt": '"Hi" means what?'}
    ]


def test_a_row_with_too_many_cells_fails_alone(tmp_path):
    bad, good = values(tmp_path, "id,prompt\n1,One, two\n2,Three\n")
    assert ("3 cells" in bad.message, good) == (True, {"id": "2", "prompt": "Three"})


@pytest.mark.parametrize("text", ["sentence\nHello there\n", "1,Who is it?\n2,Why is it?\n"])
def test_a_csv_file_without_a_column_of_prompts_is_refused(tmp_path, text):
    with pytest.raises(TuttiError, match="no column named prompt"):
        records(tmp_path, text, "input.csv")


def test_a_markdown_tables_rule_is_no_row(tmp_path):
    assert values(tmp_path, "| id | prompt |\n|---|:---|\n| 1 | Hi |\n") == [{"id": "1", "prompt": "Hi"}]


def test_a_table_of_media_with_unknown_columns_is_not_sent_as_prompts(tmp_path):
    with pytest.raises(TuttiError, match="no column named prompt"):
        values(tmp_path, "User Prompt,Audio File\nWhat is said?,a.wav\n", "input.txt")
