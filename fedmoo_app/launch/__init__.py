"""Starts and ends Flower's and Ray's processes, and makes their keys."""
