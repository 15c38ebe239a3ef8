"""Speed, scaling and memory against stock Flower and pfl. See docs/measurements/speed.md."""
