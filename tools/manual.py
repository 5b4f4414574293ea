"""Parsing of the manual's Markdown pages, for the site builder and the documentation tests."""

import ast
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent


def list_pages(root: Path = ROOT) -> list[Path]:
    """Return the README and every Markdown page under `docs/`."""
    return [root / "README.md", *sorted((root / "docs").rglob("*.md"))]


def extract_code_blocks(page: Path, language: str) -> list[str]:
    """Return the fenced code blocks of `page` whose info string is `language`."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    return [code for info_string, code in blocks if info_string == language]


def iter_dotted_names(page: Path) -> Iterator[str]:
    """Yield the dotted `cuvee.` names that `page` imports in examples or quotes as inline code."""
    yield from re.findall(r"`(cuvee(?:\.\w+)+)[`(]", page.read_text("utf-8"))
    for code in extract_code_blocks(page, "python"):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.ImportFrom) and str(node.module).split(".")[0] == "cuvee":
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def resolve_dotted_name(dotted_name: str) -> object:
    """Return what `from a.b import c` binds for "a.b.c"; an attribute path may follow the module.

    Raises:
        AttributeError: The name does not exist.
    """
    parent_name, _, name = dotted_name.rpartition(".")
    if parent_name and hasattr(parent := resolve_dotted_name(parent_name), name):
        return getattr(parent, name)
    return pkgutil.resolve_name(dotted_name)


def iter_sections(text: str) -> Iterator[tuple[str, str]]:
    """Yield the context and the text of each section of a Markdown page.

    The context is the section's own text and that of the enclosing sections, up to their first
    subheading.
    """
    # Comment lines in code blocks look like headings.
    text = re.sub(r"^```.*?^```", lambda block: block[0].replace("#", ""), text, flags=re.S | re.M)
    ancestors: dict[int, str] = {}
    for section in re.split(r"^(?=#+ )", text, flags=re.M):
        depth = len(section) - len(section.lstrip("#"))
        ancestors = {level: body for level, body in ancestors.items() if level < depth}
        ancestors[depth] = section
        yield "".join(ancestors.values()), section
