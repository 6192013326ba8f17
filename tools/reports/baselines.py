"""The comparison with the baselines that `fit` stores in a model, as text."""

from collections.abc import Mapping


def format_comparison(held_out_errors: Mapping[str, float]) -> list[str]:
    """Return one line with each estimator's error, or none if there was no comparison."""
    if not held_out_errors:
        return []
    cells = [f"{name} {100 * error:.3g}%" for name, error in held_out_errors.items()]
    return [f"Held-out error when fitted, relative to the prior's: {', '.join(cells)}"]
