import json

import pytest
import torch
from typer.testing import CliRunner

from moiety import bench, expert_ffn
from moiety.cli import app
from tests.inference.folders import save, talking_model

SMALL = ["--shape", "32,16,8,2", "--tokens", "5", "--seconds", "0"]


@pytest.fixture(autouse=True)
def quick_limits(monkeypatch):
    monkeypatch.setattr("moiety.bench.machine.COLD_BYTES", 1 << 20)
    monkeypatch.setattr("moiety.kernels.cpu.limits._PASSES", 1000)


def run(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def rows_of(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["rows"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float16"])
def test_every_peer_is_right_and_timed(dtype):
    rows = rows_of(*SMALL, "--dtype", dtype)
    assert {(row["work"], row["routing"]) for row in rows} == {
        (work, routing) for work in ("forward", "training") for routing in ("even", "skewed")
    }
    for row in rows:
        seconds = row["seconds"]
        assert list(seconds) == ["moiety", "eager", "grouped_mm"]
        assert row["speedup"] == min(seconds["eager"], seconds["grouped_mm"]) / seconds["moiety"]
        assert row["flops"] == 6 * 5 * 2 * 32 * 16 * (3 if row["work"] == "training" else 1)


def test_wrong_peers_are_not_timed():
    def wrong_output(layer):
        return lambda x, ids, gates: expert_ffn(x, ids, gates, *layer, "geglu") * 1.1

    def wrong_gradient(layer):
        return lambda x, ids, gates: expert_ffn(x, ids, gates, layer.w_up, 2 * layer.w_down - layer.w_down.detach())

    peers = {"output": bench.Peer(wrong_output), "gradient": bench.Peer(wrong_gradient)}
    forward, training = bench.measure_layers(bench.cases(["32,16,8,2"], [5], routings=["even"]), 0, peers=peers)
    assert forward.notes == {"output": "wrong answer"} and "gradient" in forward.seconds
    assert training.notes == {"output": "wrong answer", "gradient": "wrong answer"}


def test_our_own_wrong_answer_stops_the_run(monkeypatch):
    monkeypatch.setattr("moiety.bench.layers.expert_ffn", lambda x, *_, **__: torch.zeros_like(x))
    with pytest.raises(AssertionError, match="reference"):
        next(bench.measure_layers(bench.cases(["32,16,8,2"], [5]), 0))


def test_whole_layers():
    rows = rows_of(*SMALL, "--layer", "all")
    assert [row["layer"] for row in rows] == 2 * list(bench.METHODS)
    assert all(("eager" in row["seconds"]) == (row["layer"] == "default") for row in rows)


def test_whole_model(tmp_path):
    tiny_folder = save(tmp_path / "model", talking_model())
    text = tmp_path / "text.txt"
    text.write_text("The ferry leaves the north pier every hour. " * 20)
    prompt, generation, training = rows_of(
        tiny_folder, "--tokens", 16, "--text", text, "--work", "training", "--seconds", 0
    )
    assert prompt["perplexity"]["moiety"] == pytest.approx(prompt["perplexity"]["eager"], rel=5e-3)
    assert set(prompt["peak_bytes"]) == set(generation["seconds"]) == {"moiety", "eager", "grouped_mm"}
    assert training["work"] == "training"


def test_table_and_plot(tmp_path):
    picture = tmp_path / "speed.png"
    result = run(*SMALL, "--work", "Forward", "--plot", picture)
    assert result.stdout.count("| 32,16,8,2 | forward") == 2
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "exists already" in run(*SMALL, "--plot", picture).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shape", "1,2,3"], "d,n,E,k"),
        (["--shape", "8,8,2,3"], "no larger than E"),
        (["--shape", "100000,100000,1000,2"], "GB"),
        (["--tokens", "0"], "tokens"),
        (["--dtype", "int8"], "dtype"),
        (["--device", "tpu"], "device"),
        (["--layer", "best"], "layer"),
        (["--text", "a.txt"], "--text"),
        (["some/model", "--shape", "small"], "--shape"),
    ],
)
def test_bad_settings_get_one_line(arguments, cause):
    result = run(*arguments)
    assert result.exit_code == 1 and cause in result.stderr and len(result.stderr.strip().splitlines()) == 1
