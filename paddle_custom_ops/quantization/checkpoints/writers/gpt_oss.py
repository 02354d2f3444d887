"""gpt-oss, as published for transformers and in its original form. Its scheme has no settings."""

from ..floats import EXPONENTS, FloatLayout

LAYOUTS = (
    FloatLayout("_blocks", "uint8", "_scales", EXPONENTS, splits_rows=True),
    FloatLayout(".blocks", "uint8", ".scales", EXPONENTS, splits_rows=True),
)
