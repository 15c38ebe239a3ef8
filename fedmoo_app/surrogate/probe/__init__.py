"""The shipped predictor: a cheap probe of the data, which small networks correct for a design."""
