"""Rounding on a GPU, in random models that are wide enough to reach the tuned kernels."""

import json

import ml_dtypes
import numpy as np
import pytest

import paddle_custom_ops as pco
import tiny
from paddle_custom_ops.models.decoder import Decoder
from paddle_custom_ops.models.layers import Precision
from paddle_custom_ops.models.settings import read_settings
from support import require_tensor_cores

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SMALLER = {"num_hidden_layers": 2, "mlp_only_layers": [1], "intermediate_size": 512,
           "num_attention_heads": 8, "num_experts": 8, "num_experts_per_tok": 3,
           "moe_intermediate_size": 512}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config, rng, tensors = QWEN3_30B | SMALLER, np.random.default_rng(0), {}
    blank = Decoder(read_settings(config), Precision("float32", "float32"))
    for name, parameter in blank.named_parameters():
        values = rng.standard_normal(parameter.shape, np.float32) * 0.03 + ("norm" in name)
        tensors[name] = (values.swapaxes(1, 2) if values.ndim == 3 else values).astype(
            ml_dtypes.bfloat16
        )
    return tiny.write(tmp_path_factory.mktemp("wide"), config, tensors)


@pytest.mark.parametrize("format", [None, "nvfp4", "fp8_e4m3", "fp6_e3m2"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kernels", ["newest", "ampere", "blas"])
def test_logits_have_the_same_bits_alone_and_among_eight(
    gpu, folder, seen_logits, rng, monkeypatch, format, dtype, kernels
):
    monkeypatch.setenv("PCO_PRODUCTS", kernels)
    if format is None:
        require_tensor_cores()
    model = pco.models.load(folder, format, dense_format=format, dtype=dtype)
    prompts = [rng.integers(4096, size=n).tolist() for n in (1, 2, 9, 17, 63, 64, 300, 700)]

    def steps(prompts):
        """As [prompt, step, vocabulary]."""
        seen_logits.clear()
        pco.models.generate(model, prompts, max_new_tokens=4)
        first, later = seen_logits[: len(prompts)], seen_logits[len(prompts) :]
        return np.stack([np.concatenate(first), *later], 1)

    alone = np.concatenate([steps([prompt]) for prompt in prompts])
    for count in 3, 5, 8:
        np.testing.assert_array_equal(steps(prompts[:count]), alone[:count])


@pytest.mark.large
def test_bfloat16_errs_little_more_than_in_transformers(gpu, tmp_path, seen_logits, rng):
    """Four layers of Qwen3-30B-A3B, against the same weights in float32."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from safetensors.torch import save_file

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**QWEN3_30B)
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    save_file(peer.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    prompts = rng.integers(4096, size=(8, 200)).tolist()
    new = pco.models.generate(
        pco.models.load(tmp_path), prompts, max_new_tokens=64, temperature=1, seed=list(range(8))
    )
    ours = np.stack([np.concatenate(seen_logits[:8]), *seen_logits[8:]], 1)

    ids = torch.tensor([prompt + own[:-1] for prompt, own in zip(prompts, new)], device="cuda")
    with torch.no_grad():
        theirs = peer(ids).logits[:, -64:].float().cpu().numpy()
        exact = peer.float()(ids).logits[:, -64:].cpu().numpy()
    errors = [np.sqrt(np.mean((found - exact) ** 2)) for found in (ours, theirs)]
    print(f"RMS error {errors[0]:.4g}, and {errors[1]:.4g} in transformers")
    assert errors[0] <= 1.25 * errors[1]
