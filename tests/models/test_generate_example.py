"""examples/generate.py on a tiny model, whose tokens are words."""

import json
import re
import sys
from types import SimpleNamespace

import pytest

import paddle_custom_ops as pco
import tiny
import tuning
from support import examples

example = examples.load("generate.py")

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
    return tiny.write_with_words(tmp_path, "mixtral")


@pytest.fixture
def run(folder, capsys):
    return lambda *arguments: examples.run("generate.py", capsys, "--model", folder, *arguments)


@pytest.fixture
def refusal(folder, capsys):
    return lambda *rest: examples.refusal("generate.py", capsys, "--model", folder, *rest)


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


def test_an_adapter(run, folder):
    model, adapter = pco.models.load(folder), tuning.RECORDS / "listed"
    pco.quantization.load_adapter(model, adapter)
    out = run(PROMPT, "--max-new-tokens", "16", "--adapter", adapter).out
    assert out == text([*IDS, *pco.models.stream(model, IDS, max_new_tokens=16)]) + "\n"
    assert out != run(PROMPT, "--max-new-tokens", "16").out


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
    assert example.as_chat(folder, [{"role": "user", "content": PROMPT}]) == f"w5\n{PROMPT}\nw9"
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
        ([PROMPT, "--adapter", "./missing"], "load_adapter: .*missing"),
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
