"""Compression for any Flower app: `CompressedGrid` on the server, `compression_mod` on the nodes.

This package adapts Flower's messages to `codecs/arrays/`. It needs neither torch nor Ray.
"""
