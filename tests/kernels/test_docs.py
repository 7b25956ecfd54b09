import re
from pathlib import Path

from moiety.kernels.activation import NAMED

PAGE = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text("utf-8")


def test_the_examples_run():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    assert names["y"].shape == names["x"].grad.shape


def test_every_activation_is_listed():
    assert [name for name in NAMED if f"`{name}`" not in PAGE] == []
