"""The parts of a decoder layer besides its matrix products. See docs/transformer.md."""
