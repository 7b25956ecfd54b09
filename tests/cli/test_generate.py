import io
import json
import os
import re
import subprocess
import sys

import pytest
import transformers
from typer.testing import CliRunner

from moiety.cli import app, terminal
from moiety.inference import Chat
from tests.hf.tiny import tiny_config
from tests.inference.folders import VOCABULARY, byte_tokenizer, only_letters, recite, save, talking_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), talking_model())


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, ["generate", "-n", "6", "--device", "cpu", *map(str, arguments)], input=stdin)


def assert_one_line(result, words):
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{words}.*\n", result.stderr), result.stderr


def test_text_goes_to_standard_output_and_figures_to_standard_error(folder):
    result = run(folder, "Hi")
    assert re.fullmatch(r"[a-zA-Z]{6}\n", result.stdout)
    assert re.fullmatch(r"prompt: 9 tokens in [\d.]+ s; reply: 6 tokens at [\d.]+ tokens/s on cpu.*\n", result.stderr)
    figures = json.loads(run(folder, "Hi", "--json").stdout)
    assert (figures["text"], figures["new_tokens"]) == (result.stdout.strip(), 6)


def test_options_reach_the_model(folder):
    def figures(*options):
        return json.loads(run(folder, "Hi", "--json", *options).stdout)

    assert [figures(*options)["prompt_tokens"] for options in ([], ["--raw"], ["--system", "Be"])] == [9, 2, 15]
    first, again, other = (figures("--temperature", 2, "--seed", seed)["text"] for seed in (1, 1, 2))
    assert first == again != other
    for narrow in (["--top-k", 1], ["--top-p", 1e-6], ["--min-p", 1]):
        assert figures("--temperature", 2, *narrow)["text"] == figures()["text"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_piped_prompt(folder, encoding, newline):
    piped = f"Café{newline}[red]{newline}".encode(encoding)
    assert run(folder, stdin=piped).stdout == run(folder, "-", stdin=piped).stdout == run(folder, "Café\n[red]").stdout


def test_chat_survives_a_bad_turn(folder, monkeypatch):
    monkeypatch.setattr(sys.modules["moiety.cli.generate"], "_has_keyboard", lambda: True)
    result = run(folder, "--json", stdin=f"Hi\n\n{'x' * 200}\nMore\n")
    assert result.exit_code == 0
    assert [json.loads(line)["prompt_tokens"] for line in result.stdout.splitlines()] == [9, 27]
    assert result.stderr.count("error: the prompt has") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="has no pseudo-terminals")
def test_pasted_lines_are_one_message(monkeypatch):
    ask, (keyboard, line) = sys.modules["moiety.cli.generate"]._ask, os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(line) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "stdout", io.StringIO())
        for text in ("One\n\n  two", "Three"):
            keys.write(f"{text}\n".encode())
            assert ask("> ") == text


def test_encoder_decoder_and_multimodal_models(tmp_path):
    vision = {
        "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64, "image_size": 28,
        "projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16,
    }  # fmt: skip
    text = tiny_config("llama4_text", vocab_size=len(VOCABULARY)).to_dict()
    wrapper = transformers.Llama4ForConditionalGeneration(
        transformers.Llama4Config(text_config=text, vision_config=vision)
    )
    for name, model in [("switch", talking_model("switch_transformers")), ("llama4", only_letters(wrapper))]:
        result = run(save(tmp_path / name, model, template=None), "Hi")
        assert re.fullmatch(r"[a-zA-Z]{6}\n", result.stdout), result.stderr
    assert_one_line(run(tmp_path / "llama4", "x" * 200), "context holds 128")
    assert_one_line(run(tmp_path / "switch", "Hi", "--system", "Be"), "needs a chat template")


def test_unusable_models_get_one_line(tmp_path):
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path / "dense")
    tiny_config(hidden_size=2**20).save_pretrained(tmp_path / "huge")
    transformers.MixtralModel(tiny_config()).save_pretrained(tmp_path / "headless")
    talking_model().save_pretrained(tmp_path / "mute")
    save(tmp_path / "strict", talking_model(), template="{{ raise_exception('no users') }}")
    for name, words in [
        ("missing", "no model at"),
        ("dense", "not a Mixture-of-Experts"),
        ("huge", "GB of memory"),
        ("headless", "does not generate text"),
        ("mute", "no tokenizer"),
        ("strict", "no users"),
    ]:
        assert_one_line(run(tmp_path / name, "Hi"), words)


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["x" * 200], None, "207 tokens, but the model's context holds 128"),
        ([" "], None, "prompt is empty"),
        ([], b"", "prompt is empty"),
        ([], b"caf\xe9", "not UTF-8"),
        (["caf\udce9"], None, "not valid UTF-8"),
        (["Hi", "--top-p", "7"], None, "top_p must be"),
        (["Hi", "--dtype", "int3"], None, "dtype must be"),
    ],
)
def test_bad_input_gets_one_line(folder, arguments, stdin, words):
    assert_one_line(run(folder, *arguments, stdin=stdin), words)


def test_ctrl_c_and_faults(folder, monkeypatch):
    def raising(error):
        def generate(*_):
            raise error

        monkeypatch.setattr(Chat, "_generate", generate)
        return run(folder, "Hi")

    assert raising(KeyboardInterrupt()).exit_code == 130
    assert_one_line(raising(RuntimeError("CUDA out of memory.\nTried")), "out of memory")
    assert isinstance(raising(KeyError("a fault")).exception, KeyError)
    monkeypatch.setenv("MOIETY_TRACEBACK", "1")
    assert isinstance(raising(ValueError("expected")).exception, ValueError)


def test_a_closed_pipe_ends_quietly(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "moiety", "generate", folder, "Hi", "--device", "cpu"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert result.returncode == 141
    assert "Error" not in result.stderr


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, b"[2J\t?\n"), (False, b"\x1b[2J\t?\n")])
def test_a_terminal_gets_no_escapes_and_no_encoding_fails(monkeypatch, is_terminal, expected):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii", newline="")
    stdout.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", stdout)
    terminal.write("\x1b[2J\té\n")
    assert stdout.buffer.getvalue() == expected


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"dtype": "bf16"}, "bf16"),
        ({"hidden_act": "swoosh"}, "swoosh"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok to 5, but a layer has only 4 experts"),
    ],
)
def test_a_mistyped_config(tmp_path, setting, words):
    config = tmp_path / "config.json"
    save(tmp_path, talking_model())
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    assert_one_line(run(tmp_path, "Hi"), words)


@pytest.mark.skipif(sys.platform == "win32", reason="cannot tell whether input waits")
def test_input_beside_a_prompt_is_noticed_and_left_unread(tmp_path, monkeypatch):
    waiting = sys.modules["moiety.cli.generate"]._has_waiting_input
    (tmp_path / "document").write_text("text")
    with open(tmp_path / "document") as document:
        monkeypatch.setattr(sys, "stdin", document)
        assert waiting() and document.read() == "text" and not waiting()


def test_reasoning_stays_off_standard_output(folder, monkeypatch):
    tokens = byte_tokenizer()("<think>Hm</think>Yes</s>").input_ids
    monkeypatch.setattr("moiety.hf.loading.Checkpoint.load_model", lambda _: recite(talking_model(), tokens))
    result = run(folder, "Hi", "-n", 30)
    assert result.stdout == "Yes\n" and result.stderr.startswith("Hm\n\nprompt: ")
    assert (
        json.loads(run(folder, "Hi", "-n", 30, "--json").stdout).items() >= {"text": "Yes", "reasoning": "Hm"}.items()
    )
    assert re.fullmatch(r"H\n\n.*--max-new-tokens while still reasoning.*\n", run(folder, "Hi", "-n", 8).stderr)


@pytest.mark.parametrize(("no_color", "expected"), [("", "\x1b[2m[2J\x1b[22m"), ("1", "[2J")])
def test_reasoning_is_dim_on_a_terminal(monkeypatch, no_color, expected):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    stderr.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    terminal.write_aside("\x1b[2J")
    assert stderr.getvalue() == expected


def test_weights_reach_the_model(folder, monkeypatch):
    encodings = []
    monkeypatch.setattr(Chat, "_generate", lambda chat, *_: encodings.append(chat.model.lm_head.weight.encoding))
    assert run(folder, "Hi", "--weights", "int8").exit_code == 0
    assert encodings == ["int8"]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer.json", '{"added_tokens": [], "model": {"type": "Newer"}}', "no tokenizer that loads"),
        ("chat_template.jinja", "{{ messages[0].content + 1 }}", "chat template refused"),
        ("added_tokens.json", '{"Hello": 259}', "knows only 259 tokens"),
    ],
)
def test_a_tokenizer_that_does_not_fit_gets_one_line(tmp_path, file, content, words):
    folder = save(tmp_path, talking_model())
    (tmp_path / file).write_text(content)
    result = CliRunner().invoke(app, ["generate", folder, "Hello"])
    assert result.exit_code == 1 and words in result.stderr and result.stderr.splitlines()[-1].startswith("error: ")
