from pathlib import Path

import pytest
from servers import Server

EXAMPLE = Path(__file__).parents[1] / "examples/rag/shardline.toml"


@pytest.mark.long
def test_the_example_retrieves_reranks_and_generates():
    with Server("--config", EXAMPLE) as server:
        body = {"question": "How much is a late book?"}
        reply = server.client.post("/v2/models/rag/generate", json=body).json()
    assert reply["source"].startswith("A late book costs")
    assert "20 cents" in reply["answer"]
