"""Log-probabilities in torch and in Triton, and the check that every fast kernel must pass."""
