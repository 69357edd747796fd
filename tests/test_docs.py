"""The links in the Markdown files, and the docs paths in other files, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, *MANUAL, *sorted(ROOT.glob("tests/**/*.md"))]


def prose(page):
    """The page without its code blocks, where `#` starts no heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_readme_lists_every_page():
    listed = {target for target, _ in links(README)}
    assert MANUAL
    assert not [page for page in MANUAL if page.resolve() not in listed]


def test_docs_paths_in_code_and_manifests_exist():
    folders = ["app", "benchmarks", "examples", "streamer"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    files += [*ROOT.glob("docker/Dockerfile*"), *ROOT.glob("docker/**/*.yaml")]
    mentions = [
        (file, path)
        for file in files
        for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))
    ]
    assert mentions
    assert not [(file, path) for file, path in mentions if not (ROOT / path).exists()]
