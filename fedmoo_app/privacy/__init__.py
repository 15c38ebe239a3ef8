"""Randomness, accounting and masks, on established libraries. Both ends use them."""
