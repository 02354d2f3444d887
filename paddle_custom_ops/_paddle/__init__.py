"""All that depends on Paddle's version or mode: loading, calling, tracing and in-place updates."""
