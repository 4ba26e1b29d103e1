"""Frames and media in pieces, so that no message passes gRPC's default limit of 4 MB."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator

from tutti.errors import InvalidRequestError, TooLargeError
from tutti.v1.prompt_pb2 import Media, Prompt
from tutti.v1.tensor_pb2 import Frame, Tensor

MAX_MESSAGE_BYTES = 4 << 20
PIECE_BYTES = MAX_MESSAGE_BYTES // 2
MAX_FRAME_BYTES = 1 << 30
MAX_MEDIA_BYTES = 512 << 20


def split_frame(frame: Frame) -> Iterator[Frame]:
    """The frame itself if it is small, else its pieces."""
    if frame.ByteSize() <= PIECE_BYTES:
        yield frame
        return
    head = Frame()
    head.CopyFrom(frame)
    head.continues = True
    for tensor in head.tensors.values():
        tensor.ClearField("data")
    yield head
    for name, tensor in frame.tensors.items():
        for data in _split_bytes(tensor.data):
            yield Frame(tensors={name: Tensor(data=data)}, continues=True)
    yield Frame()


async def join_frames(pieces: AsyncIterator[Frame]) -> AsyncIterator[Frame]:
    """Whole frames, from frames and pieces of frames."""
    async for frame in pieces:
        if frame.continues:
            await _fill_frame(frame, pieces)
        yield frame


async def _fill_frame(frame: Frame, pieces: AsyncIterator[Frame]) -> None:
    parts = {name: [tensor.data] for name, tensor in frame.tensors.items()}
    size = 0
    while frame.continues:
        piece = await anext(pieces, None)
        if piece is None:
            raise InvalidRequestError("The stream ended inside a frame. Send its last piece too.")
        if not set(piece.tensors) <= set(parts):
            raise InvalidRequestError("A piece of a frame has a tensor that its first piece did not name.")
        size += piece.ByteSize()
        if size > MAX_FRAME_BYTES:
            raise TooLargeError(f"A frame passes {MAX_FRAME_BYTES >> 20} MiB. Send fewer rows at a time.")
        for name, tensor in piece.tensors.items():
            parts[name].append(tensor.data)
        frame.continues = piece.continues
    for name, data in parts.items():
        frame.tensors[name].data = b"".join(data)


def media_of(prompt: Prompt) -> list[Media]:
    return [part.media for message in prompt.messages for part in message.parts if part.HasField("media")]


def detach_media(items: Iterable[Media]) -> list[bytes]:
    """Takes the bytes out of each item, and returns the pieces to send after the start message."""
    pieces: list[bytes] = []
    for media in items:
        data = media.data
        media.size = len(data)
        media.ClearField("data")
        pieces.extend(_split_bytes(data))
    return pieces


async def attach_media(
    items: list[Media], pieces: AsyncIterator[bytes], keep: Callable[[bytearray], bytes] = bytes
) -> None:
    """Completes each item from `pieces`, reading no more of them than it needs.

    An item's `data` becomes what `keep` gives for its file.
    """
    total = sum(max(media.size, len(media.data)) for media in items)
    if total > MAX_MEDIA_BYTES:
        raise TooLargeError(
            f"The request has {total >> 20} MiB of media, and the limit is {MAX_MEDIA_BYTES >> 20} MiB. "
            "Compress the files, or send fewer."
        )
    spare = memoryview(b"")
    for media in items:
        file = bytearray(media.data)
        while (missing := media.size - len(file)) > 0:
            fresh = None if spare else await anext(pieces, None)
            if (piece := spare or fresh) is None:
                raise InvalidRequestError(
                    f"A file of {media.size} bytes lacks its last {missing}. "
                    "Send them as `media_piece` messages straight after the start."
                )
            file += piece[:missing]
            spare = memoryview(piece)[missing:]
        media.data = keep(file)


def _split_bytes(data: bytes) -> Iterator[bytes]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))
