"""Write the key reference and the Flower app's run config from the keys' declarations.

.venv/bin/python scripts/write_keys.py
"""

import re
import textwrap
from pathlib import Path

from fedmoo_app.base.keys import Topic, as_toml
from fedmoo_app.settings import all_keys

ROOT = Path(__file__).parents[1]
TABLE_HEADER = "| key | default | meaning |\n|---|---|---|\n"
CONFIG_HEADER = "[tool.flwr.app.config]\n"


def keys_of(topic):
    return [key for key in all_keys().values() if key.topic is topic]


def replaced(pattern, new, text):
    """Put `new` in place of what follows the pattern's first group."""
    text, count = re.subn(pattern, lambda match: match[1] + new, text, count=1)
    if not count:
        raise SystemExit(f"Nothing matches {pattern!r}.")
    return text


def reference(text):
    """Each topic's section has one table. The prose around the tables is written by hand."""
    for topic in Topic:
        rows = "".join(
            f"| `{key.name}` | `{as_toml(key.listed_default)}` | {key.markdown} |\n"
            for key in keys_of(topic)
        )
        text = replaced(rf"(## {topic}\n(?:[^|\n].*\n|\n)*)(?:\|.*\n)+", TABLE_HEADER + rows, text)
    return text


def project(text):
    lines = ["# scripts/write_keys.py writes this table from the keys' declarations."]
    for topic in Topic:
        lines += ["", f"# --- {topic} ---"]
        for key in keys_of(topic):
            comment = textwrap.wrap(key.plain_help, 118, break_on_hyphens=False)
            lines += [f"# {line}" for line in comment]
            lines.append(f"{key.name} = {as_toml(key.listed_default)}")
    pattern = rf"({re.escape(CONFIG_HEADER)})(?:[^[\n].*\n|\n)*"
    return replaced(pattern, "\n".join(lines) + "\n\n", text)


FILES = {ROOT / "docs/reference/configuration.md": reference, ROOT / "pyproject.toml": project}

if __name__ == "__main__":
    for path, rewritten in FILES.items():
        path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
