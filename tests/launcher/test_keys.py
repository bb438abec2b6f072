import pytest

from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.keys import KeySources
from shardline_proto.flags import ServerFlags
from shardline_router.config import KeyConfig


@pytest.mark.parametrize(("is_locked", "cause"), [(False, "holds no key"), (True, "would be left")])
def test_an_empty_file_never_opens_the_server(tmp_path, is_locked, cause):
    (path := tmp_path / "key").write_text("# none\n")
    sources = KeySources(ServerFlags(), ((KeyConfig(name="team"), path),))
    with pytest.raises(SetupError, match=cause):
        sources.read(is_locked)
