"""schemathesis sends what the OpenAPI document allows, and what it does not."""

import subprocess
import sys


def test_no_generated_request_gets_a_5xx(site, tmp_path):
    options = "--checks not_a_server_error --seed 1 --max-examples 25 --phases fuzzing --mode all"
    command = [sys.executable, "-m", "schemathesis.cli", "run", *options.split()]
    result = subprocess.run(
        [*command, "--suppress-health-check=all", f"{site.url}/api-doc/openapi.json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"success", "validation"} <= set(site.service.outcomes)
