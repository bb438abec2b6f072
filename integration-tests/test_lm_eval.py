"""lm-eval scores a task through the server as it does through transformers (make lm-eval)."""

import json

import pytest
from servers import SMOL

pytestmark = pytest.mark.long

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "the city of Rome", "Berlin"]),
    ("Which animal purrs?", ["A cat 猫", "A fox 🦊", "An owl"]),
    ("What is two plus two?", ["4", "twenty-two", "5"]),
    ("What colour is a clear sky at noon?", ["Blue", "Green", "Black, with stars"]),
    ("Water freezes into what?", ["Ice", "Steam", "Crème brûlée"]),
    ("Which planet do we live on?", ["Earth", "Mars", "Jupiter"]),
]


def test_log_likelihoods_match_the_hf_backend(smol_fp32, tmp_path):
    from lm_eval import simple_evaluate  # installed only by its make target

    data = tmp_path / "questions.jsonl"
    data.write_text(
        "\n".join(json.dumps({"text": q, "choices": c, "gold": 0}) for q, c in QUESTIONS)
    )
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{text}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }

    def score(backend, **arguments):
        run = simple_evaluate(backend, arguments, tasks=[dict(task)], batch_size=4, device="cpu")
        samples = sorted(run["samples"]["questions"], key=lambda sample: sample["doc_id"])
        return zip(*(pair for sample in samples for pair in sample["filtered_resps"]), strict=True)

    url = f"{smol_fp32.url}/v1/completions"
    served, served_greedy = score("local-completions", model=SMOL, base_url=url)
    expected, expected_greedy = score("hf", pretrained=SMOL, dtype="float32")
    print("largest difference:", max(abs(a - b) for a, b in zip(served, expected, strict=True)))
    assert len(served) == 3 * len(QUESTIONS)
    assert served == pytest.approx(expected, abs=1e-3)
    assert served_greedy == expected_greedy
