"""MkDocs hooks that build the site from pages that are written for GitHub."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
# Files outside docs/, by their path in the site.
ROOT_FILES = {
    "index.md": "README.md",
    **{path: path for path in ("CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "examples/movielens/NOTICE.md")},
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds `ROOT_FILES` to the site, with their links made relative to docs/."""
    for site_path, repository_path in ROOT_FILES.items():
        content = (ROOT / repository_path).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, site_path, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Redirects links to `ROOT_FILES`, and unescapes the pipes that GitHub needs escaped in a table's code."""
    for site_path, repository_path in ROOT_FILES.items():
        markdown = markdown.replace(f"](../{repository_path}", f"]({site_path}")
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)
