"""New data for a saved model, read as its training data were."""
