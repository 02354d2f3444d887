"""examples/generate.py on a tiny model, whose tokens are words."""

import json
import re
import runpy
import sys
from types import SimpleNamespace

import pytest

import paddle_custom_ops as pco
import tiny
from support import threads
from support.checkout import ROOT

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/generate.py")))

PROMPT, IDS = "w3 w17 w0", [3, 17, 0]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role != "user" %}{{ raise_exception("not a user") }}{% endif %}
{{ message.content }}
{% endfor %}
{% if add_generation_prompt %}w9{% endif %}"""


def text(ids):
    return " ".join(f"w{i}" for i in ids)


@pytest.fixture
def folder(tmp_path):
    tiny.write(tmp_path, tiny.short_config("mixtral"), tiny.tensors("mixtral"))
    words = {f"w{i}": i for i in range(tiny.N_WORD)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    described = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    # As after training. It must not cut prompts short.
    described["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    return tmp_path


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """Runs the command, and returns what it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate.py", "--model", str(folder), *arguments])
        with threads(1):  # It puts the number back afterwards.
            example.main()
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(run, capsys):
    """The message of a command that must fail."""

    def refusal(*arguments):
        with pytest.raises(SystemExit) as caught:
            run(*arguments)
        assert caught.value.code
        return f"{capsys.readouterr().err}{caught.value.code}"

    return refusal


@pytest.mark.parametrize(
    ("flags", "formats", "options"),
    [
        ("", {}, {}),
        ("--format nvfp4", {"format": "nvfp4"}, {}),
        ("--format mxfp4 --dense-format float32", {"format": "mxfp4", "dense_format": "float"}, {}),
        ("--format float32 --dense-format mxfp4", {"dense_format": "mxfp4"}, {}),
        ("--repetition-penalty 3", {}, {"repetition": 3}),
        ("--temperature 2 --seed 1", {}, {"temperature": 2, "seed": 1}),
        ("--top-p 0.99 --seed 1", {}, {"temperature": 1, "top_p": 0.99, "seed": 1}),
    ],
)
def test_it_prints_the_text_and_then_its_cost(run, folder, flags, formats, options):
    out, err = run(PROMPT, "--max-new-tokens", "16", *flags.split())
    model = pco.models.load(folder, **formats)
    assert out == text([*IDS, *pco.models.stream(model, IDS, max_new_tokens=16, **options)]) + "\n"
    assert "Loading" in err
    assert re.search(r"New tokens: 16, .* [\d.]+ a second\. Peak memory: [\d.]+ GB", err)


def test_it_stops_at_any_end_token(run, folder):
    first = next(pco.models.stream(pco.models.load(folder), IDS, max_new_tokens=1))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [99, first]}))
    out, err = run(PROMPT)
    assert out == PROMPT + "\n"
    assert "New tokens: 0" in err


@pytest.mark.parametrize("where", ["config", "list", "file"])
def test_the_chat_template(run, folder, where):
    templates = {"config": TEMPLATE, "list": [{"name": "default", "template": TEMPLATE}]}
    config = {"bos_token": {"content": "w5"}, "chat_template": templates.get(where)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if where == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert example.as_chat(folder, PROMPT) == f"w5\n{PROMPT}\nw9"
    new = pco.models.stream(pco.models.load(folder), [5, *IDS, 9], max_new_tokens=6)
    assert run(PROMPT, "--chat", "--max-new-tokens", "6").out == text(new) + "\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [("", "there is none"), ("{{ messages.pop() }}", "unsafe"), ("{% if %}", "Expected")],
)
def test_a_chat_template_that_cannot_run(refusal, folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    assert re.search(f"chat template .*{message}", refusal(PROMPT, "--chat"))


def test_streaming_keeps_characters_whole():
    tokenizer = SimpleNamespace(decode=lambda ids: bytes(ids).decode(errors="replace"))

    def pieces(data):
        return [
            piece for piece in example.as_text(tokenizer, list("語".encode()[1:]), data) if piece
        ]

    assert pieces("aé語🦙!".encode()) == list("aé語🦙!")
    assert pieces("a🦙".encode()[:-1]) == ["a"]
    assert pieces(b"\xffa") == ["\ufffda"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        ([PROMPT, "--format", "int3"], "nvfp4.*int3"),
        ([PROMPT, "--temperature", "-1"], "temperature must"),
        ([PROMPT, "--max-new-tokens", "0"], "at least 1"),
        ([PROMPT, "--model", "./missing"], "must be a folder, or a name on the Hub"),
        ([PROMPT, "--model", "some/name"], "pip install huggingface_hub"),
    ],
)
def test_bad_arguments(refusal, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # Nothing can be downloaded.
    assert re.search(message, refusal(*arguments))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(refusal, folder, name):
    (folder / name).unlink()
    assert name in refusal(PROMPT)
