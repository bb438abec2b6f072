import pytest
import torch

from shardline_shards.backends.cuda.graphs import RecordedSteps
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch
from tests.shards.backends.cpu.cases import batch_of
from tests.shards.backends.cuda.stand_ins import record_eagerly

SPARE = 99


class Witness:
    """A forward pass that returns each token's id, and notes what it was given."""

    def __init__(self):
        self.calls = []

    def __call__(self, batch):
        assert all(x.dtype == torch.int32 and x.is_contiguous() for x in batch.tensors())
        self.addresses = [x.data_ptr() for x in batch.tensors()]
        self.calls.append(batch.map(torch.clone))
        return batch.token_ids[:, None].clone()


@pytest.fixture
def witness():
    return Witness()


@pytest.fixture
def forward(witness):
    def padding(size):
        return synthetic_batch([Prompt([0], 0, [[SPARE]])] * size, torch.device("cpu"), 16, 100)

    return RecordedSteps(witness, record_eagerly, (2, 1, 5), padding)


def decodes(*contexts):
    chunks = [
        ([10 * i + n for n in range(-(-end // 16))], end - 1, end) for i, end in enumerate(contexts)
    ]
    return batch_of(chunks, token_ids=list(contexts))


def test_recording_touches_only_the_spare_block(witness, forward):
    assert [len(batch.token_ids) for batch in witness.calls] == [5, 5, 2, 2, 1]
    for batch in witness.calls:
        assert batch.cache_slots[0].eq(SPARE * 16).all()
        assert batch.block_tables[0][:, 0].eq(SPARE).all()
        assert batch.max_context_length == 100  # grids are fixed when they are recorded


def test_padding_keeps_nothing_of_a_larger_step(witness, forward):
    assert forward(decodes(100, 17, 40, 5, 33)).flatten().tolist() == [100, 17, 40, 5, 33]
    addresses = witness.addresses
    assert forward(decodes(18, 3, 16)).flatten().tolist() == [18, 3, 16]
    assert witness.addresses == addresses
    assert all(address % 16 == 0 for address in addresses)
    padded = witness.calls[-1]
    assert padded.token_ids.tolist() == [18, 3, 16, 0, 0]
    assert padded.positions.tolist() == [17, 2, 15, 0, 0]
    assert padded.cache_slots[0].tolist() == [17, 162, 335, SPARE * 16, SPARE * 16]
    assert padded.context_lengths.tolist() == [18, 3, 16, 1, 1]
    assert padded.query_starts.tolist() == [0, 1, 2, 3, 4, 5]
    assert padded.block_tables[0][:, 0].tolist() == [0, 10, 20, SPARE, SPARE]
    assert padded.block_tables[0][0, 1] == 1


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (2, 2), (3, 5), (6, 6)])
def test_a_step_takes_the_smallest_size_that_holds_it(witness, forward, rows, size):
    assert len(forward(decodes(*[7] * rows))) == rows
    assert len(witness.calls[-1].token_ids) == size


def test_a_step_with_a_prompt_is_padded_with_tokens_and_empty_sequences(witness, forward):
    forward(decodes(100, 17, 40, 5, 33))
    addresses = witness.addresses
    assert forward(batch_of([([3], 4, 7), ([5], 0, 1)], token_ids=[9, 8, 7, 6])).shape == (4, 1)
    padded = witness.calls[-1]
    assert (witness.addresses, padded.max_query_length) == (addresses, 2)
    assert padded.token_ids.tolist() == [9, 8, 7, 6, 0]
    assert padded.cache_slots[0].tolist() == [52, 53, 54, 80, SPARE * 16]
    assert padded.query_starts.tolist() == [0, 3, 4, 5, 5, 5]
    assert padded.context_lengths.tolist() == [7, 1, 1, 1, 1]
    assert padded.block_tables[0][:, 0].tolist() == [3, 5, SPARE, SPARE, SPARE]
    forward(decodes(18, 3, 16))
    assert witness.calls[-1].query_starts.tolist() == [0, 1, 2, 3, 4, 5]
    assert witness.calls[-1].cache_slots[0].tolist()[3:] == [SPARE * 16] * 2


def test_a_longer_step_is_not_replayed(witness, forward):
    forward(batch_of([([0], 0, 6)]))
    assert witness.calls[-1].query_starts.tolist() == [0, 6]
