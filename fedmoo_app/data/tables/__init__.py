"""From the cells of a table to its features, targets and subjects."""
