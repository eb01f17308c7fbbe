"""Calls `mxjax probe`, and reads what it prints."""

import re

from typer.testing import CliRunner

from mxjax.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["probe", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def verdicts(text):
    rows = re.findall(r"^\| (\w+) +\| (\S+) +\| (\S+) +\| ([a-z]+) +\|(.*)\|$", text, re.MULTILINE)
    return {name: (new, verdict, others.strip()) for name, _, new, verdict, others in rows}


def corrected(text):
    return {
        name: new for name, (new, verdict, _) in verdicts(text).items() if verdict == "corrected"
    }
