"""Writes records/peft/ with transformers 5, PEFT and torch: python tests/models/record_peft.py

Each folder is an adapter, with the logits that it gives, and for some the losses of tuning it. With
--logits MODEL ADAPTER OUT, it only writes the logits of another adapter.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

import tiny
import tuning


def open_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def logits_with(model_folder, adapter_folder):
    model = peft.PeftModel.from_pretrained(open_model(model_folder), adapter_folder).eval()
    with torch.no_grad():
        return model(torch.tensor([tiny.IDS])).logits[0].numpy()


def losses_of(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, tuning.RATE, weight_decay=tuning.DECAY)
    for ids, labels in tuning.batches():
        loss = model(torch.tensor(ids), labels=torch.tensor(labels)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def write_listed(folder):
    """As PEFT wrote it for the Mixtral of transformers 4, whose experts were linear layers."""
    peft.LoraConfig(r=1, lora_alpha=3, target_modules=["w1", "w2", "w3"]).save_pretrained(folder)
    shapes = {}
    for name, (n_out, n_in) in (
        item for item in tiny.record("mixtral")["shapes"].items() if ".experts." in item[0]
    ):
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        shapes |= {f"{stem}.lora_A.weight": (1, n_in), f"{stem}.lora_B.weight": (n_out, 1)}
    arrays = {name: tiny.draw(name, shape).astype(np.float16) for name, shape in shapes.items()}
    save_file(arrays, folder / "adapter_model.safetensors", {"format": "pt"})


def record(name, model_folder):
    case, settings = tuning.ADAPTERS[name]
    folder = tuning.RECORDS / name
    tiny.write(model_folder, tiny.record(case)["config"], tiny.tensors(case))
    found = {}
    if settings is None:
        write_listed(folder)
    else:
        base = open_model(model_folder)
        base.name_or_path = case
        model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, **settings}))
        for key, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data[:] = torch.tensor(
                    tiny.draw(key.replace("gate_up", ""), parameter.shape)
                )
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        if name in tuning.TUNED:
            found["losses"] = np.array(list(losses_of(model)))
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True) + "\n")
    save_file(found | {"logits": logits_with(model_folder, folder)}, folder / "results.safetensors")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--logits"]:
        np.save(sys.argv[4], logits_with(*sys.argv[2:4]))
    else:
        # Those that name a release of PEFT are written only by that.
        own = [name for name in tuning.ADAPTERS if name.endswith(peft.__version__)]
        for name in own or [name for name in tuning.ADAPTERS if not name[-1].isdigit()]:
            with tempfile.TemporaryDirectory() as folder:
                record(name, Path(folder))
