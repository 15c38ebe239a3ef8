"""Scores as sums that merge, with their intervals and thresholds."""
