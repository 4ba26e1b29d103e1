"""Each entry of tests/data/readings is a written line and its reading. They are model-labelled."""

from pathlib import Path

import pytest

from tutti_talker.text.phrases import Phraser

FOLDER = Path(__file__).parents[3] / "data/readings"
READINGS = [
    (path.stem, *entry.splitlines())
    for path in sorted(FOLDER.glob("*.txt"))
    for entry in path.read_text("utf-8").split("\n\n")
]


@pytest.mark.parametrize(("language", "written", "said"), READINGS, ids=[entry[1] for entry in READINGS])
def test_reading(language, written, said):
    phraser = Phraser(language)
    phraser.push("One Two Three Four Five Six.\n\n")  # After this, phrases are whole sentences.
    phrases = [phrase for char in written.replace("\\n", "\n") for phrase in phraser.push(char)]
    assert " ".join(phrase.text for phrase in phrases + phraser.finish()) == said
