"""How many tokens a draft model is asked for."""

import random
from itertools import product

import pytest

from shardline_router.scheduling.cost import StepCost
from shardline_router.scheduling.drafts import ModelDrafter

COST = StepCost(0.08, 0.01, 1e-6, draft=StepCost(0.008, 0.001, 1e-7))


def seconds(count, sequences=1, context=100):
    checked = COST.of_decodes(sequences * (1 + count), context)
    return checked + count * COST.draft.of_decodes(sequences, context)


def test_two_timings_predict_the_steps_between():
    """As measured with SmolLM2-1.7B on two cores of a Zen 3. A straight line is 37% off at 4."""
    ms = {1: 103, 2: 95, 4: 109, 6: 132, 8: 174, 12: 237, 16: 306, 24: 450, 32: 597}
    token = (ms[32] - ms[1]) / 31
    cost = StepCost(ms[1] - token, token)
    assert {n: cost.of_decodes(n, 0) for n in ms} == pytest.approx(ms, rel=0.15)


def test_the_count_is_the_best_of_all():
    found = set()
    for acceptance, *load in product([0.1, 0.5, 0.8, 0.99], [1, 4, 64], [10, 30_000]):
        tokens = [(1 - acceptance ** (count + 1)) / (1 - acceptance) for count in range(7)]
        rates = [each / seconds(count, *load) for count, each in enumerate(tokens)]
        found.add(best := rates.index(max(rates)))
        assert COST.best_draft_count(acceptance, *load, most=6) == best
    assert {0, 1, 6} < found


def test_a_useless_draft_model_costs_little_and_is_used_again_once_it_is_right():
    drafter = ModelDrafter(lambda share, context: COST.best_draft_count(share, 1, context, 6))
    rng = random.Random(0)

    def gain(acceptance):
        tokens = spent = 0
        for _ in range(1000):
            count = len(drafter.propose([0] * 100, 6))
            right = next((n for n in range(count) if rng.random() >= acceptance), count)
            if count:
                drafter.learn(right)
            tokens, spent = tokens + 1 + right, spent + seconds(count)
        return tokens * seconds(0) / spent

    assert gain(0) > 0.95
    assert gain(0.9) > 2
