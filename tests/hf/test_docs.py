import re
from pathlib import Path

from typer.main import get_command

from moiety.cli import app
from tests.inference.folders import save, talking_model

DOCS = Path(__file__).parents[2] / "docs"


def test_the_examples_run(tmp_path, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "transformers.md").read_text("utf-8"), re.DOTALL))
    code, names = re.subn(r'"ibm-granite/[^"]+"', lambda _: repr(save(tmp_path, talking_model("granitemoe"))), code)
    assert names == 1
    exec(code, {})
    assert "'fused': 2" in capsys.readouterr().out


def test_every_option_of_generate_is_documented():
    page = (DOCS / "generate.md").read_text("utf-8")
    options = [name for option in get_command(app).commands["generate"].params for name in option.opts]
    assert [name for name in options if name.startswith("-") and f"`{name}" not in page] == []
