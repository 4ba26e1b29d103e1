"""Checks a prompt's pictures and videos without a model, and says which part of a request is at fault."""

import contextlib
from collections.abc import Iterator

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.stage_pb2 import MODALITY_IMAGE, MODALITY_VIDEO
from tutti_thinker.media.picture import picture_size
from tutti_thinker.media.video.probe import probe_video

_READERS = {MODALITY_IMAGE: picture_size, MODALITY_VIDEO: probe_video}


def check_headers(prompt: Prompt) -> None:
    for index, message in enumerate(prompt.messages):
        for number, part in enumerate(message.parts):
            if (read := _READERS.get(part.media.modality)) and not part.media.url:
                with errors_at(path_of(index, number)):
                    read(part.media.data)


def path_of(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}]"


@contextlib.contextmanager
def errors_at(path: str) -> Iterator[None]:
    """Adds the item's path in the request to an error."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error.message}", param=path, code=error.code) from error
