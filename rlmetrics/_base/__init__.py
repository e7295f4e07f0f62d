"""What the whole package stands on: checks, arrays, weights and the arithmetic of moments."""
