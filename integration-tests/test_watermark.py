"""transformers' detector finds the mark."""

import torch
import transformers as hf
from servers import SMOL

PROMPT = "Here is a long story about a lighthouse keeper and her cat. Once upon a time,"


def test_a_detector_tells_marked_text_from_plain(smol, clients):
    def written(seed, watermark):
        parameters = {"max_new_tokens": 100, "do_sample": True, "seed": seed, "details": True}
        body = {"inputs": PROMPT, "parameters": parameters | {"watermark": watermark}}
        details = smol.client.post("/generate", json=body).json()["details"]
        return [token["id"] for token in details["tokens"]]

    cases = [(seed, watermark) for watermark in (True, False) for seed in range(3)]
    outputs = list(clients.map(written, *zip(*cases, strict=True)))
    assert written(0, True) == outputs[0]  # alone, as among the others

    scheme = hf.WatermarkingConfig(greenlist_ratio=0.5, bias=2.0, seeding_scheme="lefthash")
    detector = hf.WatermarkDetector(hf.AutoConfig.from_pretrained(SMOL), "cpu", scheme)
    marked, plain = (
        detector(torch.tensor([[id for ids in group for id in ids]]), return_dict=True).z_score[0]
        for group in (outputs[:3], outputs[3:])
    )
    print(f"z = {marked:.1f} marked, {plain:.1f} plain")
    assert marked > 6 and abs(plain) < 3
