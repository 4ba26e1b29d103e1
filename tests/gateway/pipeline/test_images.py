import random

import pytest

from tutti.pieces import PIECE_BYTES
from tutti_gateway.pipeline.images import Event, in_pieces


@pytest.mark.parametrize(
    ("size", "count"), [(PIECE_BYTES, 1), (2 * PIECE_BYTES, 2), (2 * PIECE_BYTES + 1, 3)]
)
async def test_a_large_picture_crosses_grpc_in_pieces(size, count):
    data = random.Random(0).randbytes(size)

    async def events():
        yield Event(picture={"number": 3, "data": data})

    pieces = [event.picture async for event in in_pieces(events())]
    assert [(x.number, x.continues) for x in pieces] == [(3, True)] * (count - 1) + [(3, False)]
    assert b"".join(piece.data for piece in pieces) == data
