"""Secure aggregation in the round. Its cryptography is in `fedmoo_app.privacy`."""
