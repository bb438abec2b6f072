import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """As in a shard. On a busy machine, torch's spinning threads make small operations crawl."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
