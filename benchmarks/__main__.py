"""python -m benchmarks SUITE [SPLIT ...] [--OPTION VALUE ...] prints the suite's tables."""

import ast
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import cyclopts

import benchmarks
from benchmarks.harness import Split, print_table


def main(suite: str | None = None, /, *splits: Path, **options: str) -> None:
    """Time Cuvee beside reference libraries. Without a suite, list the suites and their options.

    Args:
        suite: A module of this package.
        splits: Directories that hold train.parquet and test.parquet.
        options: The suite's own options, as Python literals or plain words.
    """
    if suite:
        arguments = {name: _parse_literal(value) for name, value in options.items()}
        run = import_module(f"benchmarks.{suite}").run
        print_table(run([Split(directory) for directory in splits], **arguments))
        return
    for module_info in pkgutil.iter_modules(benchmarks.__path__):
        if not module_info.name.startswith("_"):
            module = import_module(f"benchmarks.{module_info.name}")
            if hasattr(module, "run"):
                flags = list(inspect.signature(module.run).parameters.values())[1:]
                shown = "".join(f" --{each.name} {each.default!r}" for each in flags)
                print(f"{module_info.name}{shown}\n    {module.__doc__.splitlines()[0]}")


def _parse_literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text


cyclopts.run(main)
