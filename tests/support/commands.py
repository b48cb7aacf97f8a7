"""The `kvplug` command, in this process."""

import json


def run(*arguments, typed=None):
    from typer.testing import CliRunner

    from kvplug_cli.main import app

    return CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)


def run_json(*arguments, status=0):
    result = run(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)
