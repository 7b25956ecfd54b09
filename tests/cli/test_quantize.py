import json
import signal

from typer.testing import CliRunner

from moiety.cli import app
from moiety.hf import weights
from tests.inference.folders import save, talking_model


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_a_quantised_folder_generates_as_the_source_does(tmp_path):
    source, out = save(tmp_path / "source", talking_model()), tmp_path / "new/int4"
    figures = json.loads(run("quantize", source, "--weights", "int4", "--out", out, "--json").stdout)
    assert figures["bytes"] == (out / "moiety.safetensors").stat().st_size < figures["source_bytes"] / 2
    options = ("Hello", "-n", 6, "--temperature", 0)
    reply = run("generate", out, *options).stdout
    assert len(reply.strip()) == 6 and reply == run("generate", source, "--weights", "int4", *options).stdout

    for arguments, words in [(("--out", out), "already exists"), (("--out", "x", "--weights", "3"), "weights must be")]:
        result = run("quantize", source, *arguments)
        assert (result.exit_code, result.stdout) == (1, "") and words in result.stderr


def test_a_model_without_a_tokenizer(tmp_path):
    talking_model().save_pretrained(tmp_path / "source")
    result = run("quantize", tmp_path / "source", "--out", tmp_path / "out")
    assert "int8" in result.stdout and "no tokenizer" in result.stderr


def test_being_told_to_stop_leaves_nothing(tmp_path, monkeypatch):
    source = save(tmp_path / "source", talking_model())
    monkeypatch.setattr(weights, "_packed", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run("quantize", source, "--out", tmp_path / "out").exit_code == 130
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
