"""Classical regressions, which need no gradient descent and run inside a model's step."""
