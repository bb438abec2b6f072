"""What can be checked of deploy/ without a container engine or a cluster."""

import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from torch.distributed.run import get_args_parser

from shardline_launcher.cli import shardline_parser
from shardline_launcher.config.parsing import read_flags

DEPLOY = Path(__file__).parents[1] / "deploy"
KUBERNETES = "1.33"
RESOURCES = [
    resource
    for path in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
]


def pod_templates():
    for resource in RESOURCES:
        spec = resource["spec"]
        group = spec.get("leaderWorkerTemplate", {})
        templates = (spec.get("template"), group.get("leaderTemplate"), group.get("workerTemplate"))
        yield from filter(None, templates)


def flags_of(command):
    command = [re.sub(r"\$\(\w+\)", "name", word) for word in command]
    if command[0] == "torchrun":
        torchrun = get_args_parser().parse_args(command[1:])
        assert torchrun.no_python
        command = [torchrun.training_script, *torchrun.training_script_args]
    if command[0] == "text-generation-launcher":
        command = ["shardline", "serve", *command[1:]]
    assert command[0] == "shardline"
    return read_flags(shardline_parser().parse_args(command[1:]), {})


def test_the_built_in_kinds_and_every_pod_validate_strictly():
    built_in = [
        each for each in RESOURCES if each["kind"] not in ("LeaderWorkerSet", "ScaledObject")
    ]
    pods = [{"apiVersion": "v1", "kind": "Pod", **template} for template in pod_templates()]
    assert (len(built_in), len(pods)) == (4, 3)
    for resource in built_in + pods:
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)
    misspelt = {**pods[0], "spec": {**pods[0]["spec"], "enableServiceLink": False}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, KUBERNETES, strict=True)


def test_every_container_has_valid_flags_the_right_probes_and_time_to_drain():
    for pod in (template["spec"] for template in pod_templates()):
        for container in pod["containers"]:
            flags = flags_of(container["command"] + container["args"]).server
            pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
            if container["command"] == ["torchrun"]:
                assert 5 + 90 < pause < pod["terminationGracePeriodSeconds"]
                continue
            assert pause + flags.graceful_termination_timeout < pod["terminationGracePeriodSeconds"]
            assert (flags.hostname, flags.port) == (
                "0.0.0.0",
                container["ports"][0]["containerPort"],
            )
            assert container["livenessProbe"]["httpGet"]["path"] == "/live"
            assert container["readinessProbe"]["httpGet"]["path"] == "/health"


def test_the_images_command_parses():
    lists = re.findall(r"^(?:ENTRYPOINT|CMD) (.*)$", (DEPLOY / "Dockerfile").read_text(), re.M)
    assert flags_of([word for each in lists for word in json.loads(each)]).logs.json_output
