"""The three renderers of a page: HTML, Markdown and the terminal."""
