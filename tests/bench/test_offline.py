"""The parts of the offline kit and its check. A whole run takes minutes, and is not here."""

import os
import random
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline_bench import random_llama
from shardline_bench.offline import SOURCE, check, kit, report, serve, steps, versions
from shardline_bench.offline.steps import Outcome, Step
from shardline_bench.traffic.prompts import synthetic


def python(name, code, share=1, needs=()):
    return Step(name, share, [sys.executable, "-u", "-c", code], needs)


def run_all(plan, seconds, folder):
    return list(steps.run_all(plan, time.monotonic() + seconds, os.environ, folder))


def test_the_steps_go_on_past_a_failure(tmp_path):
    plan = [
        python("fails", "print('a figure'); raise SystemExit('a cause')"),
        Step("absent", 1, [tmp_path / "nothing"]),
        python("dependent", "", needs=("fails",)),
        python("bytes", "import os; os.write(1, b'\\xff ok')"),
        Step("slow", 1, ["echo", "reference backend"], expects="cuda backend"),
    ]
    outcomes = run_all(plan, 600, tmp_path)
    verdicts = ["failed with status 1", "failed to start", "skipped: needs fails", "passed"]
    verdicts.append('failed: did not say "cuda backend"')
    assert [outcome.verdict for outcome in outcomes] == verdicts
    assert (outcomes[0].output, outcomes[0].log) == ("a figure\n", "a cause\n")
    assert outcomes[3].output == "\ufffd ok"
    assert run_all(plan[:1], 0, tmp_path)[0].verdict == "skipped: no time left"


def test_a_hang_takes_only_its_share(tmp_path):
    plan = [python("hangs", "import time; time.sleep(600)"), python("later", "", share=999)]
    assert [outcome.verdict for outcome in run_all(plan, 300, tmp_path)] == ["timed out", "passed"]


def test_a_stubborn_process_in_a_group_of_its_own_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_ENDINGS", [(ending, 0.3) for ending, _ in steps._ENDINGS])
    code = (
        "import signal, subprocess\n"
        "for ending in signal.SIGINT, signal.SIGABRT: signal.signal(ending, signal.SIG_IGN)\n"
        "print(subprocess.Popen(['sleep', '600'], process_group=0).pid)"
    )
    (outcome,) = run_all([python("leaves one", code)], 600, tmp_path)
    left = [p for p in psutil.process_iter(["status"]) if p.pid == int(outcome.output)]
    assert [p for p in left if p.info["status"] != psutil.STATUS_ZOMBIE] == []


def test_the_report_names_unfinished_steps_and_keeps_output_in_its_block():
    plan = [Step("first", 1, ["a", "b c"]), Step("second", 1, ["d"])]
    text = report.render("Here.", plan, [Outcome(plan[0], "timed out", 7.2, "```\n# x", "why")])
    assert "0 of 2 steps passed" in text
    assert "| first | timed out | 7 |\n| second | not finished | |" in text
    assert "````\n$ a 'b c'\n```\n# x\n````" in text
    assert "```\nwhy\n```" in text


def test_a_slow_path_or_a_failed_request_fails_the_server():
    assert serve.faults({"fallbacks": []}, [{"errors": {}}]) == []
    slow, failed = serve.faults({"fallbacks": ["no kernels"]}, [{"errors": {"HTTP 500": 2}}])
    assert "no kernels" in slow and "HTTP 500" in failed


def write_wheel(folder, name, version, needs=(), files=()):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", metadata + "".join(f"Requires-Dist: {n}\n" for n in needs)
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in files))
        for file in files:
            wheel.writestr(file, file)
    return path


def test_the_kit_holds_what_is_absent_or_too_old(tmp_path):
    write_wheel(tmp_path, "app", "1", ["big_one>=1", "old>=2"])
    write_wheel(tmp_path, "big_one", "9", ["huge"])
    write_wheel(tmp_path, "old", "2", ["absent"])
    write_wheel(tmp_path, "absent", "3")
    listing = tmp_path / "installed.txt"
    listing.write_bytes(b"\xef\xbb\xbfBig.One==1.5+cu130  # a note\r\n\r\nold==1\r\n")
    flags = ["--no-index", f"--find-links={tmp_path}", *kit._target_flags("3.12", "2.35", "x86_64")]
    assert kit.missing(["app"], kit.read_installed(listing), flags) == {
        "app==1",
        "old==2",
        "absent==3",
    }
    listing.write_text("old==1\ntorch @ file:///torch.whl\n")
    with pytest.raises(SystemExit, match=r"line 2: 'torch @ .* is not NAME==VERSION"):
        kit.read_installed(listing)


@pytest.mark.parametrize(
    ("cuda", "kept"), [("13.0.2", ["cuda130"]), ("12.9", ["cuda126", "cuda128"])]
)
def test_bitsandbytes_keeps_the_libraries_that_it_could_load(tmp_path, cuda, kept):
    def files(*runtimes):
        return ["b/a.py", *(f"b/libbitsandbytes_{runtime}.so" for runtime in ("cpu", *runtimes))]

    whole = files("cuda126", "cuda128", "cuda130", "cuda132", "rocm70")
    path = write_wheel(tmp_path, "bitsandbytes", "1", files=whole)
    kit.keep_one_cuda(path, cuda)
    with zipfile.ZipFile(path) as wheel:
        assert [name for name in wheel.namelist() if name.startswith("b/")] == files(*kept)
        record = wheel.read("bitsandbytes-1.dist-info/RECORD").decode()
    assert record.split() == [f"{name},," for name in files(*kept)]


def test_the_source_counts_towards_the_size(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / "kit/core").mkdir(parents=True)
    (tmp_path / ".gitignore").write_text("/kit/")
    for name in ("source.py", "kit/core/large.whl"):
        (tmp_path / name).write_bytes(bytes(1 << 20))
    monkeypatch.setattr(kit, "SOURCE", tmp_path)
    monkeypatch.setattr(kit, "KIT", tmp_path / "kit")
    kit.check_size(2.1)
    with pytest.raises(SystemExit, match=r"over --max-mib 1\.9.*large\.whl"):
        kit.check_size(1.9)


def test_a_dependency_that_is_missing_or_unfit_is_named(tmp_path, monkeypatch):
    needs = ["made_old>=2", "made_absent", "made_optional; extra == 'x'"]
    monkeypatch.syspath_prepend(write_wheel(tmp_path, "made_app", "1", needs))
    monkeypatch.syspath_prepend(write_wheel(tmp_path, "made_old", "1", ["made_app"]))
    found = {}
    assert list(versions.survey("made_app", found)) == [
        "made_app needs made_old>=2, but 1 is installed.",
        "made_app needs made_absent, which is not installed.",
    ]
    assert found == {"made-app": "1", "made-old": "1"}


def test_gpu_tests_are_found_by_their_own_mark_or_their_fixtures(tmp_path):
    mark = "pytest.mark." + "gpu"  # in two, so that this file is not found
    files = {"test_a": mark, "test_b": "", "c/conftest": mark, "c/test_d": "", "c/helper": mark}
    (tmp_path / "tests/c").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / f"tests/{name}.py").write_text(text)
    assert check.gpu_test_files(tmp_path) == ["tests/c/test_d.py", "tests/test_a.py"]


def test_the_kit_and_the_check_start_with_the_standard_library_alone():
    code = "import shardline_bench.offline.kit, shardline_bench.offline.check"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=SOURCE / "bench", check=True)


@pytest.mark.parametrize("compact", [False, True])
def test_transformers_reads_the_random_checkpoint(tmp_path, compact):
    shape = random_llama.SHAPES["small"] | {"vocab_size": 1000, "num_hidden_layers": 1}
    random_llama.write_random_llama(tmp_path, shape, compact=compact)
    random_llama.write_tokenizer(tmp_path, 1000)
    model, loading = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    stored = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert (stored < 2 * model.num_parameters()) == compact
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight.float().std().item() == pytest.approx(0.02, rel=0.05)
    assert not torch.equal(attention.q_proj.weight, attention.o_proj.weight)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    prompt = next(synthetic(random.Random(1), 512, 0)).content
    ids = tokenizer.encode(prompt)
    assert (len(tokenizer), len(ids), tokenizer.decode(ids).strip()) == (1000, 512, prompt)
    assert tokenizer.eos_token_id == model.config.eos_token_id
