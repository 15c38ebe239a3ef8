"""The renderers of a page as HTML, Markdown or terminal text, and of a table as LaTeX."""
