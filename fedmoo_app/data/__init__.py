"""Readers, partitions, preprocessing, and who holds which samples."""
