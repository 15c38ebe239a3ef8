"""What is learned: targets, loss, metrics and models."""
