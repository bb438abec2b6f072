from functools import cache

import pytest

from tests.router.chat.models import Chatter


@pytest.fixture(scope="session")
def chatter():
    return cache(Chatter)
