import subprocess
import sys

import pytest
from typer.main import get_command

from moiety.cli import app


@pytest.mark.parametrize("command", [[], *([name] for name in get_command(app).commands)], ids=str)
def test_help_has_an_example_and_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "moiety", *command, "--help"], capture_output=True, encoding="utf-8"
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "Example" in result.stdout
    assert "typer" in imported and "torch" not in imported
