"""The adapters that record_peft.py has stored, and how some of them were tuned."""

import numpy as np

import tiny

RECORDS = tiny.RECORDS / "peft"
RATE, DECAY, STEPS = 2e-3, 0.1, 30

_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
_EXPERTS_ALONE = {"target_modules": [], **_EXPERTS}
# For each, its model and its settings.
ADAPTERS = {
    "dense": ("llama-3", {"target_modules": "all-linear"}),
    "moe": ("qwen3_moe", {"target_modules": ["q_proj", "v_proj"], **_EXPERTS}),
    "keys-alone": ("qwen3", {"target_modules": ["k_proj"], "use_rslora": True}),
    "patterns": (
        "qwen2",
        {
            "target_modules": ["up_proj", "lm_head"],
            "rank_pattern": {r"0\.mlp\.up_proj": 3},
            "alpha_pattern": {"lm_head": 1},
            "lora_dropout": 0.1,
        },
    ),
    "interleaved": ("gpt_oss", _EXPERTS_ALONE),
    "down-and-router": (
        "granitemoe",
        {"target_modules": [], "target_parameters": ["experts.down_proj", "router.weight"]},
    ),
    "listed": ("mixtral", None),
    "moe-0.18.1": ("qwen3_moe", _EXPERTS_ALONE),
}
TUNED = ("dense", "moe")


def batches():
    """Two in turn, whose prompts and padding do not count."""
    ids = np.random.RandomState(0).randint(tiny.N_WORD, size=(2, 3, 12))
    labels = ids.copy()
    labels[..., :3] = labels[:, 0, 9:] = -100
    return [(ids[step % 2], labels[step % 2]) for step in range(STEPS)]
