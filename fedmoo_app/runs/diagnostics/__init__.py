"""The warnings and notes that a run gives before and after training."""
