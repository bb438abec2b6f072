"""Runs many commands for the price of one start of Python. Run it with the release's Python.

Standard input is a JSON list of [argv, environment], and standard output a list of what each
printed. argv starts with a console script's path or a module's name. `--help` prints the parser
as JSON, since its text leaves out most defaults.
"""

import argparse
import json
import os
import runpy
import signal
import sys
import tempfile
import traceback
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO


def print_parser(parser, file=None):
    keys = ("option_strings", "dest", "nargs", "default", "required", "metavar", "help")
    actions = [
        {key: getattr(action, key) for key in keys} | {"choices": list(action.choices or ())}
        for action in parser._actions
    ]
    print("\n" + json.dumps(actions, default=str))


def run(argv):
    sys.argv = argv
    try:
        if os.sep in argv[0]:
            runpy.run_path(argv[0], run_name="__main__")
        else:
            runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        print(exit.code or "")
    except Exception:
        traceback.print_exc()


def run_here(argv):
    """For `--help`, whose imports then serve every later command."""
    with redirect_stdout(StringIO()) as output, redirect_stderr(output):
        run(argv)
    return output.getvalue()


def run_forked(argv, environment):
    with tempfile.TemporaryFile("w+") as output:
        if not (child := os.fork()):
            signal.alarm(120)
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            os.environ.update(environment)
            run(argv)
            sys.stdout.flush()
            os._exit(0)
        os.waitpid(child, 0)
        output.seek(0)
        return output.read()


if __name__ == "__main__":
    argparse.ArgumentParser.print_help = print_parser
    outputs = [
        run_here(argv) if environment is None else run_forked(argv, environment)
        for argv, environment in json.load(sys.stdin)
    ]
    print(json.dumps(outputs))
