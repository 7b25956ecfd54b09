import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["methods.md", "layers.md"])
def test_a_pages_examples_run_in_order(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    torch.manual_seed(0)
    exec("\n".join(blocks), {})


def test_the_bias_example_balances_and_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bias_balancing.py", str(tmp_path / "loads.png")])
    example = runpy.run_path(str(ROOT / "examples" / "bias_balancing.py"), run_name="__main__")
    first, *_, last = map(float, re.findall(r"CV (\S+)", capsys.readouterr().out))
    assert first > 1 and last < 0.17  # the floor of a random router
    assert (tmp_path / "loads.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        example["main"]()
    assert "exists" in capsys.readouterr().err
