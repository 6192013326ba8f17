"""Running the fusions of a rig: from their tables to their published streams."""
