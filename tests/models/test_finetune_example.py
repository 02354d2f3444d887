"""examples/finetune.py on a tiny model, whose tokens are words."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import paddle_custom_ops as pco
import tiny
from support import examples, guides, numpy, tensor

example = examples.load("finetune.py")

END = 39
TEMPLATE = """{% for own in messages %}{{ "w8" if own.role == "user" else "w9" }} {{ own.content }}
{% endfor %}{% if add_generation_prompt %}w9 {% endif %}"""
CHAT = [{"role": "user", "content": "w4 w5"}, {"role": "assistant", "content": "w6"}]
# A line, its ids, and how many of those are not learned.
RECORDS = [
    ({"text": "w1 w2 w3 w7"}, [1, 2, 3, 7, END], 1),
    ({"prompt": "w10 w11 ", "completion": "w12", "id": 5}, [10, 11, 12, END], 2),
    ({"messages": CHAT}, [8, 4, 5, 9, 6], 4),
]


@pytest.fixture
def model(tmp_path):
    folder = tiny.write_with_words(tmp_path / "model", "granitemoe")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, 38]}))
    return folder


@pytest.fixture
def data(tmp_path):
    """As Windows' Notepad writes it, and with an empty line."""
    path, lines = tmp_path / "data.jsonl", [json.dumps(line) for line, _, _ in RECORDS]
    path.write_text("\r\n".join([*lines, "", ""]), "utf-8-sig")
    return path


@pytest.fixture
def arguments(model, data, tmp_path):
    return [data, tmp_path / "out", "--model", model]


@pytest.mark.parametrize("max_tokens", [5, 100])
def test_the_first_loss_is_the_mean_over_the_learned_tokens(capsys, model, arguments, max_tokens):
    out, err = examples.run("finetune.py", capsys, *arguments, "--max-tokens", max_tokens)
    plain, expected = pco.models.load(model, "nvfp4"), []
    for _, ids, n_prompt in RECORDS:
        logits = numpy(plain(tensor([ids])))[0].astype(float)
        losses = np.log(np.exp(logits).sum(1))[:-1] - logits[range(len(ids) - 1), ids[1:]]
        expected += list(losses[n_prompt - 1 :])
    assert guides.losses(out)[0] == pytest.approx(np.mean(expected), abs=1e-5)
    assert re.search(r"step 3 of 3: .* min left", out)
    assert "Peak memory" in err


def test_generate_gives_what_was_learned(capsys, model, arguments):
    examples.run("finetune.py", capsys, *arguments, "--epochs", 30, "--learning-rate", 0.01)
    flags = "--model", model, "--format", "nvfp4", "--adapter", arguments[1]
    assert examples.run("generate.py", capsys, "w1", *flags).out == "w1 w2 w3 w7\n"


def test_it_goes_on_after_a_kill_with_the_same_losses(model, data, tmp_path):
    def start(out):
        flags = "--epochs 12 --batch-size 2 --save-every 3 --dropout 0.1 --learning-rate 0.01"
        script = [sys.executable, examples.FOLDER / "finetune.py", data, tmp_path / out]
        command = [*script, "--model", model, "--threads", "1", *flags.split()]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path)

    with start("whole") as whole, start("killed") as killed:
        next(line for line in killed.stdout if line.startswith("step 5 "))
        killed.kill()
        expected = guides.losses(whole.stdout.read())
    with start("killed") as again:
        rest = guides.losses(again.stdout.read())
    assert 0 < len(rest) <= 21
    assert rest == expected[-len(rest) :]
    first, second = (tmp_path / out / "adapter_model.safetensors" for out in ("whole", "killed"))
    assert first.read_bytes() == second.read_bytes()


def test_another_run_in_the_folder_is_refused(capsys, data, arguments):
    examples.run("finetune.py", capsys, *arguments, "--epochs", 1)
    data.write_text('{"text": "w1 w2"}')
    assert "differs in --epochs and data" in examples.refusal("finetune.py", capsys, *arguments)
    (arguments[1] / example.STATE).unlink()
    assert "holds another adapter" in examples.refusal("finetune.py", capsys, *arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "w1",}', "it is not JSON"),
        (b'{"text": "w\xe9"}', "can't decode"),
        (rb'{"text": "w1 \ud83d"}', "surrogates"),
        (b'["w1"]', "it must have"),
        (b'{"text": null}', "it must have"),
        (b'{"prompt": "w1"}', "it must have"),
        (b'{"text": ""}', "no tokens to learn"),
        (b'{"prompt": "w1 w2", "completion": ""}', "no tokens to learn"),
        (b'{"messages": "w1"}', "must list two or more"),
        (json.dumps({"messages": CHAT[::-1]}).encode(), 'the role "assistant"'),
        (json.dumps({"text": "w1 " * 1024}).encode(), "it has 1025 tokens"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_record_is_named_by_its_line(capsys, data, arguments, line, message):
    data.write_bytes(data.read_bytes() + line)
    found = examples.refusal("finetune.py", capsys, *arguments)
    assert re.search(rf"data\.jsonl, line 5: .*{message}", found)


def test_a_file_that_is_missing_or_empty(capsys, data, arguments):
    data.write_text("\n")
    assert "has no records" in examples.refusal("finetune.py", capsys, *arguments)
    data.unlink()
    assert "No such file" in examples.refusal("finetune.py", capsys, *arguments)
