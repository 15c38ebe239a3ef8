"""A run's models: writing, loading, predicting and exporting."""
