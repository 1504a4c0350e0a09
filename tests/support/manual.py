"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_CONTRIBUTORS = ("architecture.md", "contributing.md", "corner-cases.md", "formats.md")
USERS_PAGES = [page for page in PAGES if page.name not in FOR_CONTRIBUTORS]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
