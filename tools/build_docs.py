"""Build the documentation site into `build/site`: `python -m tools.build_docs`.

The manual is copied to `build/site-source`, where the command and API reference pages are generated
from the installed package. The navigation follows the directory tree, so no page is registered.
"""

import inspect
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import cuvee
from cuvee.cli import app
from cuvee.config import Config
from tools.manual import ROOT, iter_dotted_names, list_pages, resolve_dotted_name

SOURCE_DIRECTORY = ROOT / "build" / "site-source"
"""`docs_dir` in zensical.toml."""


def build_site() -> int:
    """Write the site's sources, run Zensical in strict mode, and return its exit status."""
    shutil.rmtree(SOURCE_DIRECTORY, ignore_errors=True)
    copy_manual(SOURCE_DIRECTORY)
    write_reference(SOURCE_DIRECTORY / "reference")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    return subprocess.call(command, cwd=ROOT)


def copy_manual(output_directory: Path) -> None:
    """Copy `docs/`, and add the top-level pages to it with their links adjusted."""
    shutil.copytree(ROOT / "docs", output_directory)
    for page in output_directory.rglob("*.md"):
        text = re.sub(r"\]\(((?:\.\./)*)\.\./(?=[A-Z]+\.md)", r"](\1", page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    for page in ROOT.glob("*.md"):
        text = page.read_text("utf-8").replace("](docs/", "](")
        (output_directory / page.name).write_text(text, "utf-8")


def write_reference(output_directory: Path) -> None:
    """Write one page for the commands and one for each public module."""
    output_directory.mkdir(exist_ok=True)
    (output_directory / "commands.md").write_text(render_commands(), "utf-8")
    (output_directory / "python").mkdir()
    for module_name, members in collect_public_api().items():
        stem = "index" if module_name == "cuvee" else module_name
        page = output_directory / "python" / f"{stem}.md"
        page.write_text(render_module(module_name, members), "utf-8")


def render_commands() -> str:
    """Return the command reference as Markdown, without the table of contents that the site has."""
    text = app.generate_docs()
    return "# Commands\n\n" + text[text.index("**Commands**") :]


def collect_public_api() -> dict[str, dict[str, object]]:
    """Return the public objects by module and name.

    Public are the exports of `cuvee` and of the subpackages that it exports, and every other name
    that the manual shows.
    """
    names = {name for page in list_pages() for name in iter_documented_names(page)}
    exports = {f"cuvee.{name}": getattr(cuvee, name) for name in cuvee.__all__}
    for path, value in exports.items():
        names |= {path, *(f"{path}.{name}" for name in list_exports(value))}
    api: dict[str, dict[str, object]] = defaultdict(dict)
    for path in sorted(names):
        module_name, _, name = path.rpartition(".")
        value = resolve_dotted_name(path)
        if not inspect.ismodule(value) and inspect.ismodule(resolve_dotted_name(module_name)):
            api[module_name][name] = value
    return api


def iter_documented_names(page: Path) -> Iterator[str]:
    """Yield the dotted names of `page`, and the members that it quotes of the modules it names."""
    inline_code = " ".join(re.findall(r"`([^`\n]+)`", page.read_text("utf-8")))
    words = set(re.findall(r"\w+", inline_code))
    for path in iter_dotted_names(page):
        yield path
        if inspect.ismodule(module := resolve_dotted_name(path)):
            for name in words.intersection(vars(module)):
                if getattr(getattr(module, name), "__module__", None) == path:
                    yield f"{path}.{name}"


def list_exports(package: object) -> list[str]:
    """Return the names that a package exports; none for any other object."""
    if not isinstance(package, ModuleType):
        return []
    public_names = [name for name in dir(package) if not name.startswith("_")]
    return getattr(package, "__all__", public_names)


def render_module(module_name: str, members: dict[str, object]) -> str:
    """Return a module's page as mkdocstrings directives."""
    sections = [f"# {module_name}"]
    for name, value in members.items():
        # The import path can be ambiguous to static analysis: `cuvee.fit` may also be a module.
        is_defined = inspect.isclass(value) or inspect.isfunction(value)
        path = f"{value.__module__}.{value.__name__}" if is_defined else f"{module_name}.{name}"
        options = [f"heading: {name}", f"toc_label: {name}"]
        if inspect.isclass(value) and issubclass(value, Config):
            options.append(f"inherited_members: [{', '.join(value.model_fields)}]")
        sections.append("\n      ".join([f"::: {path}\n    options:", *options]))
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    sys.exit(build_site())
