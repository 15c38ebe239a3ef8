"""Flower as a carrier: the strategy, messages and transports. It makes no decisions."""
