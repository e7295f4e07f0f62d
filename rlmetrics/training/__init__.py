"""What a training loop wraps around the core."""
