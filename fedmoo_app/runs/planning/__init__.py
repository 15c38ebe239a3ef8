"""Planning for a run: the question that its settings ask, its predictor, and the plan as text."""
