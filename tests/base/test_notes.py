import subprocess
import sys

from fedmoo_app.base.notes import tell_once


def test_a_child_process_tells_only_what_its_parent_has_not(caplog):
    tell_once("old news")
    tell_once("old news")
    code = "from fedmoo_app.base.notes import tell_once as t; t('old news'); t('fresh news')"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (caplog.messages, child.stderr) == (["old news"], "fresh news\n")
