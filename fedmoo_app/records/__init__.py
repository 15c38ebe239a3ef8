"""Settings and every stored format, each declared once for its writer and its readers."""
