import re
from pathlib import Path

import pytest
import torch
from transformers import TrainingArguments
from typer.main import get_command

import moiety
from moiety.cli import app
from tests.hf.tiny import TOKENS, tiny_model
from tests.inference.folders import save, talking_model

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "printed"), [("transformers.md", "'fused': 2"), ("decoding.md", ""), ("../README.md", "")]
)
def test_the_examples_run(page, printed, tmp_path, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL))
    code, names = re.subn(r'"ibm-granite/[^"]+"', lambda _: repr(save(tmp_path, talking_model("granitemoe"))), code)
    assert names == 1
    exec(code, {})
    assert printed in capsys.readouterr().out


def test_the_trainer_example_takes_the_step_of_a_plain_loop(tmp_path):
    example = {"moiety": moiety}
    exec(
        re.search(
            r"from transformers import Trainer.*?(?=```)", (DOCS / "transformers.md").read_text("utf-8"), re.DOTALL
        )[0],
        example,
    )
    balance = [moiety.SwitchLoss(1, "sequence"), moiety.BiasBalance()]
    trained, looped = (moiety.accelerate(tiny_model("deepseek_v3"), balance).train() for _ in range(2))
    arguments = TrainingArguments(
        tmp_path, max_steps=1, optim="sgd", learning_rate=0.1, max_grad_norm=0, per_device_train_batch_size=1,
        gradient_accumulation_steps=2, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no",
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    example["BalancedTrainer"](trained, arguments, train_dataset=data, callbacks=[example["UpdateBalance"]()]).train()

    (looped(TOKENS, labels=TOKENS).loss + moiety.balance_loss(looped)).backward()
    torch.optim.SGD(looped.parameters(), 0.1).step()
    moiety.update_balance(looped)
    torch.testing.assert_close(trained.state_dict(), looped.state_dict())


@pytest.mark.parametrize(("command", "file"), [("generate", "generate.md"), ("bench", "benchmarks.md")])
def test_every_option_is_documented(command, file):
    page = (DOCS / file).read_text("utf-8")
    options = [name for option in get_command(app).commands[command].params for name in option.opts]
    assert [name for name in options if name.startswith("-") and f"`{name}" not in page] == []
