"""Writes records/ with transformers 5 and torch: python tests/models/record.py"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import tiny


def record(case, folder):
    config = tiny.short_config(case)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    model.save_pretrained(folder, save_original_format="stacked" not in case)
    shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
    written = {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}
    (tiny.RECORDS / f"{case}.json").write_text(json.dumps(written, sort_keys=True) + "\n")

    tiny.write(folder, config, tiny.tensors(case))
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.tensor([tiny.IDS])).logits[0].numpy()


if __name__ == "__main__":
    tiny.RECORDS.mkdir(exist_ok=True)
    logits = {}
    for case in tiny.CASES:
        with tempfile.TemporaryDirectory() as folder:
            logits[case] = record(case, Path(folder))
    save_file(logits, tiny.RECORDS / "logits.safetensors")
