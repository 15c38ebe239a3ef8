"""What only a real site does: its data, its terms and what it keeps on disk."""
