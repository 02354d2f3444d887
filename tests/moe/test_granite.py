"""Layers of a trained model, against transformers."""

import numpy as np
import paddle
import pytest

from paddle_custom_ops import moe
from support import numpy, tensor

pytestmark = pytest.mark.pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = [0, 11, 23]
TEXT = (
    "A mixture of experts sends each token to a few of many small networks, so a model can hold far"
    " more weights than any one token uses. In 1991 it had 4 experts; today some have 256 or more."
)


@pytest.fixture(scope="module")
def passes():
    """What each layer's block took and gave when the model read the text."""
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    seen = {}
    for index in LAYERS:

        def record(_, inputs, output, index=index):
            y = output[0] if isinstance(output, tuple) else output
            seen[index] = inputs[0].numpy().copy(), y.numpy().copy()

        model.layers[index].block_sparse_moe.register_forward_hook(record)
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return seen


def read_state(index):
    """From the checkpoint itself, whose names do not change with transformers' release."""
    import huggingface_hub
    import safetensors

    names = {
        "gate.weight": "router.layer",
        "experts.gate_up_proj": "input_linear",
        "experts.down_proj": "output_linear",
    }
    path = huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        block = f"model.layers.{index}.block_sparse_moe"
        stored = {ours: file.get_tensor(f"{block}.{name}.weight") for ours, name in names.items()}
    return {name: weight.float().mT.contiguous().numpy() for name, weight in stored.items()}


@pytest.mark.parametrize("index", LAYERS)
def test_a_layer_matches_transformers(device, passes, index):
    gate = paddle.nn.Linear(1024, 32, bias_attr=False)
    layer = moe.MoELayer(gate, moe.GatedExperts(32, hidden=1024, width=512), k=8)
    layer.set_state_dict(read_state(index))
    x, expected = passes[index]
    np.testing.assert_allclose(numpy(layer(tensor(x))[0]), expected, rtol=1e-4, atol=1e-4)
