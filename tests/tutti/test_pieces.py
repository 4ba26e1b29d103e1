import asyncio
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tutti import pieces, tensors
from tutti.errors import InvalidRequestError, TooLargeError
from tutti.v1.prompt_pb2 import Media
from tutti.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Frame, Tensor

DTYPES = ["<f4", ">f4", "f2", ml_dtypes.bfloat16, "i8", "i4", "i2", "u1", "?"]


async def stream(items):
    for item in items:
        yield item


@given(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), max_size=4))
def test_any_array_survives_the_wire(dtype, shape):
    array = np.asarray(np.random.default_rng(0).uniform(0, 99, shape)).astype(dtype).T
    back = tensors.decode(Tensor.FromString(tensors.encode(array).SerializeToString()))
    assert (back.dtype.name, back.shape, back.tolist()) == (array.dtype.name, array.shape, array.tolist())


def test_bytes_are_little_endian():
    assert tensors.encode(np.array([1], ">i4")).data == b"\x01\0\0\0"
    assert tensors.encode(np.array([1], ml_dtypes.bfloat16)).data == b"\x80\x3f"


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (Tensor(shape=[1], data=b"x"), "unknown dtype"),
        (Tensor(dtype=DATA_TYPE_FLOAT32, shape=[2**31, 2**31], data=b"x"), "but has 1"),
        (Tensor(dtype=DATA_TYPE_FLOAT32, shape=[1] * 99, data=b"four"), "99 axes"),
        (Tensor(dtype=DATA_TYPE_FLOAT32, shape=[0, 2**31, 2**31, 2**31]), "Correct its shape"),
    ],
)
def test_a_tensor_that_contradicts_itself(tensor, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        tensors.decode(tensor)


SIDES = st.sampled_from([0, 1, 2, 3, 2**31, 2**32 - 1])


@given(st.integers(0, 9), st.lists(SIDES, max_size=9), st.sampled_from([0, 0, 1, 2, 4, 8, 24]))
def test_any_tensor_is_read_exactly_or_refused(dtype, shape, size):
    tensor = Tensor(dtype=dtype, shape=shape, data=b"\1" * size)
    try:
        assert tensors.encode(tensors.decode(tensor)) == tensor
    except InvalidRequestError as error:
        assert "tensor" in error.message


FILES = st.lists(st.binary(max_size=40), max_size=4)


@given(st.lists(FILES, max_size=3), st.integers(1, 50))
def test_frames_survive_being_cut_anywhere(contents, size):
    async def joined():
        return [frame async for frame in pieces.join_frames(stream(sent))]

    frames = [
        Frame(text="é", position=7, tensors={f"{n}": Tensor(shape=[n], data=x) for n, x in enumerate(files)})
        for files in contents
    ]
    with mock.patch.object(pieces, "PIECE_BYTES", size):
        sent = [
            Frame.FromString(x.SerializeToString()) for frame in frames for x in pieces.split_frame(frame)
        ]
    assert all(len(tensor.data) <= size for piece in sent for tensor in piece.tensors.values())
    assert asyncio.run(joined()) == frames


@given(FILES, st.integers(0, 9), st.integers(1, 50))
def test_media_survive_being_cut_anywhere(files, inline, size):
    """A client may put the start of a file in its message, and cut the rest with no regard for its end."""
    items, rest = [Media(data=x[:inline], size=len(x)) for x in files], b"".join(x[inline:] for x in files)
    asyncio.run(pieces.attach_media(items, stream(rest[n : n + size] for n in range(0, len(rest), size))))
    assert [media.data for media in items] == files


async def test_a_frame_is_refused_as_soon_as_it_passes_the_limit(monkeypatch):
    monkeypatch.setattr(pieces, "MAX_FRAME_BYTES", 1000)
    endless = iter(lambda: Frame(tensors={"a": Tensor(data=b"x")}, continues=True), None)
    with pytest.raises(TooLargeError):
        await anext(pieces.join_frames(stream(endless)))


async def test_large_frames_travel_in_pieces_under_grpcs_limit():
    rows = np.random.default_rng(0).random((1500, 1000), np.float32)
    large = Frame(
        position=7, prompt_rows=3, tensors={"a": tensors.encode(rows), "b": tensors.encode(rows[:, :2])}
    )
    frames = [Frame(text="x"), large, large]
    sent = [piece for frame in frames for piece in pieces.split_frame(frame)]
    assert max(piece.ByteSize() for piece in sent) < 4_000_000
    assert [frame async for frame in pieces.join_frames(stream(sent))] == frames
    with pytest.raises(InvalidRequestError, match="ended inside a frame"):
        await anext(pieces.join_frames(stream(list(pieces.split_frame(large))[:-1])))


async def test_media_travel_in_pieces():
    files = [np.random.default_rng(size).bytes(size) for size in (5_000_000, 0, 3)]
    items = [Media(data=data) for data in files]
    sent = pieces.detach_media(items)
    assert max(map(len, sent)) < 4_000_000
    await pieces.attach_media(items, stream(sent))
    assert [media.data for media in items] == files
    with pytest.raises(InvalidRequestError, match="lacks its last 6"):
        await pieces.attach_media([Media(size=9, data=b"ab")], stream([b"c"]))
    with pytest.raises(TooLargeError):
        await pieces.attach_media([Media(size=2**40)], stream([]))
