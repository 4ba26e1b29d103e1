import functools

import pytest

from tests.support.plans import save_published


@pytest.fixture
def published(tmp_path):
    return functools.partial(save_published, tmp_path)
