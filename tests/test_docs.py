"""The manual's examples run, its links and names resolve, and it documents every setting."""

import ast
import inspect
import os
import re
import shlex
import sys
import tomllib
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import numpy as np
import polars as pl
import pytest

from cuvee import BusinessRules, cli, models
from cuvee.config import Config
from cuvee.data.ratings import EPOCH
from cuvee.recipes.toml import from_toml
from tests.synthetic import make_ratings
from tools import build_docs
from tools.manual import (
    ROOT,
    extract_code_blocks,
    iter_dotted_names,
    iter_sections,
    list_pages,
    resolve_dotted_name,
)

PAGES = list_pages()
EXAMPLE_PAGES = [
    page
    for page in list_pages(Path(os.environ.get("CUVEE_MANUAL_ROOT", ROOT)).resolve())
    if extract_code_blocks(page, "python")
]
CONFIG_CLASSES = sorted(
    {
        value
        for members in build_docs.collect_public_api().values()
        for value in members.values()
        if inspect.isclass(value) and issubclass(value, Config) and value is not models.Chain
    },
    key=lambda config_class: config_class.__name__,
)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    data = make_ratings(users=120, items=60)
    columns = {"user": data.user + 1, "item": data.item + 1, "rating": data.value}
    ratings = pl.DataFrame({**columns, "timestamp": data.time.astype(np.int64) + EPOCH})
    ratings.write_csv(tmp_path / "ratings.csv")
    purchases = ratings.filter(pl.col("rating") >= 3).with_columns(pl.col("rating").cast(int) - 2)
    purchases.rename({"rating": "quantity"}).write_csv(tmp_path / "purchases.csv")
    genres = ["Drama", "Comedy|Drama", "Action", "Action|Comedy"]
    films = [(n, f"Film {n} ({1950 + n})", genres[n % 4]) for n in range(1, 61)]
    pl.DataFrame(films, ["item", "title", "genres"], orient="row").write_csv(tmp_path / "items.csv")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.stem)
def test_python_examples_run(page, example_files, monkeypatch):
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code in extract_code_blocks(page, "python"):
        exec(compile(code, str(page), "exec"), vars(module))


def test_shell_examples_parse():
    scripts = [
        code
        for page in PAGES
        for language in ("sh", "")
        for code in extract_code_blocks(page, language)
    ]
    command_lines = re.findall(r"^cuvee (.*)", "".join(scripts).replace("\\\n", ""), re.M)
    assert command_lines
    for line in command_lines:
        cli.app.parse_args(shlex.split(line, comments=True), exit_on_error=False)


def test_toml_examples_are_recipes():
    pages = [page for page in PAGES if page.stem != "business-rules"]
    recipes = [from_toml(code) for page in pages for code in extract_code_blocks(page, "toml")]
    assert recipes and all(recipe.members or recipe.lists for recipe in recipes)


def test_the_rules_example_is_valid_and_shows_every_key():
    (code,) = extract_code_blocks(ROOT / "docs" / "business-rules.md", "toml")
    assert BusinessRules(**tomllib.loads(code)).model_fields_set == set(BusinessRules.model_fields)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_dotted_names_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for dotted_name in iter_dotted_names(page):
        resolve_dotted_name(dotted_name)


def find_defining_class(config_class, setting):
    return next(base for base in config_class.__mro__ if setting in inspect.get_annotations(base))


def find_class_sections(pages_text, class_names):
    """Return the sections that name one of `class_names`, or whose enclosing sections do."""
    pattern = re.compile(rf"\b({'|'.join(class_names)})\b")
    sections = (section for text in pages_text for section in iter_sections(text))
    return [section for context, section in sections if pattern.search(context)]


def is_setting_documented(setting, class_names, pages_text):
    """Return whether a section on the classes has `setting`, `setting=...` or `Class(setting)`."""
    call = rf"({'|'.join(class_names)})[.(][^`]*\b{setting}\b[^`]*"
    pattern = re.compile(rf"`({setting}( ?=[^`]*)?|{call})`")
    return any(map(pattern.search, find_class_sections(pages_text, class_names)))


@cache
def read_pages():
    return [page.read_text("utf-8") for page in PAGES]


@pytest.mark.parametrize("config_class", CONFIG_CLASSES, ids=lambda value: value.__name__)
def test_every_setting_is_documented(config_class):
    missing = []
    for setting in config_class.model_fields:
        # An inherited setting needs to be described only once, for any class that has it.
        base = find_defining_class(config_class, setting)
        names = [other.__name__ for other in CONFIG_CLASSES if issubclass(other, base)]
        if not is_setting_documented(setting, names, read_pages()):
            missing.append(setting)
    assert missing == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Models\n## SVD\n| `decay` | 0.9 |", True),
        ("# Models\nUse `SVD(factors=8, decay=0.9)`.", True),
        ("# SVD\n## Settings\nUse `decay=0.9`.", True),
        ("# Models\n## SVD\nNo settings.\n## RBM\n| `decay` | 0.9 |", False),
        ("# Models\n## SVD\nSee `--decay days` and `decay_days`.", False),
        ("# Models\n## SVDpp\n| `decay` | 0.9 |", False),
    ],
)
def test_a_setting_counts_only_in_a_section_on_its_class(text, expected):
    assert is_setting_documented("decay", ["SVD"], [text]) == expected


@pytest.mark.parametrize("config_class", CONFIG_CLASSES, ids=lambda value: value.__name__)
def test_every_setting_has_a_docstring_for_the_reference(config_class):
    documented = set()
    for base in config_class.__mro__:
        if issubclass(base, Config):
            statements = ast.parse(inspect.getsource(base)).body[0].body
            for statement, following in pairwise(statements):
                if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                    documented.add(statement.target.id)
    assert set(config_class.model_fields) - documented == set()


def iter_table_defaults(section):
    """Yield (setting, value) for each literal default in a table headed `Setting | Default`."""
    for table in re.findall(r"^\| Setting \| Default \|.*\n(?:\|.*\n?)+", section, re.M):
        for setting, cell in re.findall(r"^\| `(\w+)` \| `?([^|`]+)`? \|", table, re.M):
            try:
                value = ast.literal_eval(re.sub(r"(?<=\d),(?=\d{3})", "", cell))
            except ValueError, SyntaxError:
                continue  # A description, such as "by size".
            yield setting, value


def test_documented_defaults_match_the_source():
    checked_count, mismatches = 0, []
    for context, section in (pair for text in read_pages() for pair in iter_sections(text)):
        classes = [
            value for value in CONFIG_CLASSES if re.search(rf"\b{value.__name__}\b", context)
        ]
        for setting, documented in iter_table_defaults(section):
            fields = [value.model_fields.get(setting) for value in classes]
            defaults = [field.get_default(call_default_factory=True) for field in fields if field]
            checked_count += 1
            if documented not in defaults:
                mismatches.append((section.splitlines()[0], setting, documented, defaults))
    assert checked_count and mismatches == []


def test_reference_covers_every_command_and_model(tmp_path):
    build_docs.write_reference(tmp_path)
    commands = (tmp_path / "commands.md").read_text("utf-8")
    command_names = {name for name in cli.app if not name.startswith("-")}
    assert set(re.findall(r"^## cuvee (\S+)", commands, re.M)) == command_names
    headings = re.findall(
        r"heading: (\w+)", (tmp_path / "python/cuvee.models.md").read_text("utf-8")
    )
    assert set(headings) == {name for name in dir(models) if name[0].isupper()}
