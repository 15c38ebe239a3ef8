"""Differential privacy in the round. The mechanisms themselves are in `fedmoo_app.privacy`."""
