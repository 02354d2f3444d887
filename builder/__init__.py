"""What setup.py calls: find Paddle, pick the backend, compile the library."""
