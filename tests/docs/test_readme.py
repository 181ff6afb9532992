import os
import sys
from pathlib import Path

import anyio

from tests.docs.pages import Page


async def test_the_first_screen_pays_one_refund_after_an_approval(tmp_path):
    page = Page(Path(__file__).parents[2] / "README.md")
    for name, text in {**page.files, "main.py": page.program}.items():
        (tmp_path / name).write_text(text)
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    ran = await anyio.run_process([sys.executable, "main.py"], cwd=tmp_path, env=env, stderr=None)
    assert ran.stdout.decode().splitlines() == ["Paying 25000 cents.", "Refunded A-1.", "Refunded A-1."]
