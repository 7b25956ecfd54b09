import json
import runpy
import sys
from pathlib import Path

import pytest

from tests.inference.folders import save, talking_model

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "llama_cpp.py"
# It reports its arguments as its speed.
LLAMA_BENCH = f"""#!{sys.executable}
import json, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
print(json.dumps([{{"avg_ts": sum(int(given[name]) for name in ("-p", "-n", "-d"))}}]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="runs no scripts as programs")
def test_the_comparison_runs(tmp_path, monkeypatch, capsys):
    program, gguf = tmp_path / "llama-bench", tmp_path / "Q8_0.gguf"
    program.write_text(LLAMA_BENCH)
    program.chmod(0o755)
    gguf.write_bytes(bytes(1000))
    folder = save(tmp_path / "model", talking_model(max_position_embeddings=1024))
    arguments = [SCRIPT, program, folder, "--int8", gguf, "--depth", 7, "--repetitions", 1, "--json"]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_path(str(SCRIPT), run_name="__main__")
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["llama.cpp"], row["target"]) for row in rows] == [(512, 7), (128, 2), (135, 1)]
    assert all(row["ratio"] == row["moiety"] / row["llama.cpp"] and row["GGUF MB"] == 0.001 for row in rows)
