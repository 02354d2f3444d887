import numpy as np
import pytest

import paddle_custom_ops as pco
import tiny
from paddle_custom_ops.models import batch


@pytest.fixture
def load(tmp_path):
    """Loads a tiny model. `changes` are to its config, and `stored` is its tensors' dtype."""

    def load(case, *arguments, changes=(), stored=np.float32, generation=None, **options):
        config = tiny.record(case)["config"] | dict(changes)
        folder = tiny.write(tmp_path / case, config, tiny.tensors(case, stored), generation)
        return pco.models.load(folder, *arguments, **options)

    return load


@pytest.fixture
def seen_logits(monkeypatch):
    """The logits that each step of `generate` has sampled from. Steps are then not replayed."""
    seen, sample = [], batch.sample

    def watch(logits, **options):
        seen.append(logits.astype("float32").numpy())
        return sample(logits, **options)

    monkeypatch.setattr(batch, "sample", watch)
    monkeypatch.setattr(pco.models.generation, "_can_replay", lambda _: False)
    return seen
