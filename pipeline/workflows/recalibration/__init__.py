"""The steps of `vlip calibrate`: drift with no labels, and then bias and intervals with them."""
