import pytest

from tests.checkpoints import NATIVE_FAMILIES
from tests.shards.models.harness import BACKENDS, Group, assert_close


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_a_family_gives_transformers_logits(tiny, family, ranks, backend):
    folder, expected = tiny(family)
    group = Group(folder, ranks, backend)
    assert group.models[0].impl == "native"
    assert_close(group.logits(), expected)
