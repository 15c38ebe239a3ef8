"""The search for designs, and the choice of one by the goal."""
