"""Many runs from one file, each stored as a design point."""
