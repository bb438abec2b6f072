"""What shows without a server: commands, flags, variables and make targets."""

import json
import os
import re
import subprocess
import threading
import tomllib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from release.surface import Surface

NO_MODEL = "/no/such/model"
RANK = {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
# Each of these runs soon fails. A variable is read if setting it changes what the run says.
FAILING_RUNS = (
    ("serve", {"MODEL_ID": NO_MODEL}),
    ("serve", {"MODEL_ID": str(Path(__file__).parent)}),
    ("router", {"MODEL_ID": NO_MODEL}),
    ("shard", {"MODEL_ID": NO_MODEL, "WORLD_SIZE": "1", **RANK}),
    ("shard", {"MODEL_ID": NO_MODEL, "WORLD_SIZE": "2", **RANK}),
)
NONSENSE = "/no/such/value"


@dataclass(frozen=True)
class Installation:
    source: Path
    bin: Path

    def run(self, commands):
        """What each (argv, environment) prints."""
        done = subprocess.run(
            [self.bin / "python", "-P", Path(__file__).with_name("run_commands.py")],
            input=json.dumps(commands, default=str),
            env={"PATH": os.environ["PATH"], "HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        return json.loads(done.stdout.splitlines()[-1])

    def project(self):
        return tomllib.loads((self.source / "pyproject.toml").read_text())["project"]

    def bench_modules(self):
        root = self.source / "bench"
        files = (path for path in root.rglob("*.py") if '== "__main__"' in path.read_text())
        names = (".".join(path.relative_to(root).with_suffix("").parts) for path in files)
        return sorted(name.removesuffix(".__main__") for name in names)


def observe_commands(installation, modules):
    surface = Surface()
    scripts = {name: [installation.bin / name] for name in installation.project()["scripts"]}
    _add_help(surface, installation, scripts)
    subcommands = {
        f"{name} {fact.removeprefix('choice=')}": [*argv, fact.removeprefix("choice=")]
        for name, argv in scripts.items()
        for fact in surface.get(f"{name} <1>", ())
        if fact.startswith("choice=")
    }
    _add_help(surface, installation, subcommands | {f"python -m {m}": [m] for m in modules})
    surface.add("pip extras", *installation.project()["optional-dependencies"])
    return surface


def _add_help(surface, installation, commands):
    outputs = installation.run([([*argv, "--help"], None) for argv in commands.values()])
    for name, output in zip(commands, outputs, strict=True):
        if "Traceback" in output:
            print(f"{name} --help failed:\n{output}")
            continue
        surface.add(name, "runs")
        parser = re.search(r'^\[\{"option_strings.*', output, re.MULTILINE)
        positionals = 0
        for action in json.loads(parser[0]) if parser else ():
            positionals += not action["option_strings"]
            for option in action["option_strings"] or [f"<{positionals}>"]:
                if action["dest"] != "help":
                    surface.add(f"{name} {option}", *_facts(action, option))


def _facts(action, option):
    yield {0: "switch", None: "value", "?": "value"}.get(action["nargs"], "values")
    if not action["required"] or action["nargs"] == "*":
        yield "optional"
    if re.fullmatch(r"-\w", option):
        yield from (f"means={name}" for name in action["option_strings"] if name != option)
    metavar = action["metavar"] or ""
    choices = metavar.split("|") if "|" in metavar else action["choices"]
    yield from (f"choice={choice}" for choice in choices if isinstance(choice, str))
    shown = re.search(r"\(default: (.*)\)$", action["help"] or "")
    default = shown[1] if shown else action["default"]
    if action["nargs"] != 0 or default is True:
        for each in default if isinstance(default, list) else [default]:
            text = each if isinstance(each, str) else json.dumps(each).removesuffix(".0")
            if each is not None:
                yield f"default={text}"


def observe_variables(installation, commands):
    """Those of the flags in `commands`, as far as a failing start shows them."""
    surface, script = Surface(), installation.bin / "shardline"
    for command, base in FAILING_RUNS:
        flags = (re.fullmatch(rf"shardline {command} --(\S+)", subject) for subject in commands)
        names = sorted({flag[1].upper().replace("-", "_") for flag in flags if flag} - {*surface})
        argv = [script, command]
        runs = [(argv, base), (argv, base), *((argv, base | {name: NONSENSE}) for name in names)]
        imports = [([script, "--help"], None), (["shardline_launcher.serving"], None)]
        outputs = installation.run([*imports, *runs])[len(imports) :]
        plain, again, *others = (re.sub(r"\d{4}-\d\d-\d\d[T ]\S+", "", each) for each in outputs)
        assert plain == again, "runs differ by themselves, so a difference proves nothing"
        for name, output in zip(names, others, strict=True):
            if output != plain:
                surface.add(name, "read")
    for name in _hub_variables(installation):
        surface.add(name, "read")
    return surface


def _hub_variables(installation):
    """Those that show in what a local stand-in for the Hub is asked."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(f"{self.path} {self.headers['authorization']}")
            self.send_error(404)

    tokens, script = ("HF_TOKEN", "HF_API_TOKEN"), installation.bin / "shardline"
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        base = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "MODEL_ID": "no-such/model"}
        runs = [base | {"HF_HUB_OFFLINE": "0", name: name} for name in tokens]
        runs.append(base | {"HF_HUB_OFFLINE": "1", "MODEL_ID": "no-such/offline"})
        installation.run([([script, "serve"], environment) for environment in runs])
        hub.shutdown()
    yield from (name for name in tokens if f"Bearer {name}" in str(asked))
    if asked and "offline" not in str(asked):
        yield "HF_HUB_OFFLINE"


def observe_make(installation):
    # This prints the rules, and runs none.
    command = ["make", "--print-data-base", "--question", "--no-builtin-rules", "Makefile"]
    environment = {"PATH": os.environ["PATH"]}
    done = subprocess.run(command, cwd=installation.source, env=environment, capture_output=True)
    surface = Surface()
    for rule in done.stdout.decode().split("\n\n"):
        target = re.search(r"^([a-z][\w-]*):(?!=)(.*)", rule, re.MULTILINE)
        if target and "Phony target" in rule and (target[2].strip() or "\n\t" in rule):
            surface.add(f"make {target[1]}", "target", *["ARGS"] * ("$(ARGS)" in rule))
    return surface
