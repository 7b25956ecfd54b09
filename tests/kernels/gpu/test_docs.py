import re
from pathlib import Path


def test_the_example_runs():
    page = (Path(__file__).parents[3] / "docs/gpu.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
