"""QuantizedEmbedding, against rows of a table that NumPy rounds."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
import support
from paddle_custom_ops.quantization import QuantizedEmbedding, QuantizedLinear
from support import assert_same_bits, bfloat16, numpy, programs, tensor
from test_quantized_linear import assert_close, normal, rounded

IDS = np.int64([[0, 6, 2], [5, 2, 2]])


def embedding_of(table, padding_idx=None):
    embedding = nn.Embedding(*table.shape, padding_idx=padding_idx)
    embedding.weight.set_value(table)
    return embedding


@pytest.mark.parametrize("mode", [programs.dygraph, programs.sot, programs.full_graph])
@pytest.mark.parametrize("padding_idx", [None, 0, 2, -1])
def test_rows(builtins, rng, mode, padding_idx):
    if mode is programs.sot:
        support.require_sot()
    table = normal(rng, 7, 21)
    layer = QuantizedEmbedding(embedding_of(table, padding_idx), "fp6_e2m3", 8)
    expected = embedding_of(rounded(table.T, "fp6_e2m3", 8).T, padding_idx)(tensor(IDS))
    assert_same_bits(mode(layer, [IDS], (), None, None)[0], numpy(expected))


def test_a_saved_program(builtins, rng, tmp_path):
    q = pco.quantize(tensor(normal(rng, 7, 32)), "nvfp4")
    spec = paddle.static.InputSpec([None, 3], "int32")
    paddle.jit.save(QuantizedEmbedding.from_quantized(q, 2), str(tmp_path / "model"), [spec])
    rows = paddle.jit.load(str(tmp_path / "model"))(tensor(IDS, np.int32))
    expected = np.where(IDS[..., None] == 2, 0, numpy(pco.dequantize(q))[IDS])
    np.testing.assert_array_equal(numpy(rows), expected, strict=True)  # jit.save turns -0 into 0.


def test_the_rows_follow_a_cast_and_survive_a_move(rng):
    table = normal(rng, 7, 21)
    model = nn.Sequential(QuantizedEmbedding(embedding_of(table, 0), "fp4_e2m1", None))
    model.to(dtype="bfloat16")
    model.to("cpu")
    expected = rounded(table.T, "fp4_e2m1", None).T
    expected[0] = 0
    assert_same_bits(model(tensor(IDS)), expected[IDS].astype(bfloat16))


@pytest.mark.parametrize("padding_idx", [None, 1])
@pytest.mark.parametrize("wrong", [-1, 7])
def test_an_id_outside_the_table(builtins, rng, padding_idx, wrong):
    layer = QuantizedEmbedding(embedding_of(normal(rng, 7, 4), padding_idx))
    with pytest.raises(ValueError, match="indexes"):
        layer(tensor([wrong]))
    layer.validate = False
    assert layer(tensor([wrong])).tolist() == [[0] * 4]


def test_an_output_layer_made_from_it_stays_tied(builtins, rng):
    tables, x = normal(rng, 2, 7, 21), normal(rng, 3, 21)
    embedding, other = (QuantizedEmbedding(embedding_of(table)) for table in tables)
    head = QuantizedLinear.from_quantized(embedding.quantized_weight())
    embedding.set_state_dict(other.state_dict())
    assert_close(head(tensor(x)), x @ rounded(tables[1].T, "fp8_e4m3", None))
