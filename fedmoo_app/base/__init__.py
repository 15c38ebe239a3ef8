"""What every layer uses: errors, seeds, plug-ins, text and files."""
