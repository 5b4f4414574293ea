"""`cuvee report`"""

from pathlib import Path

from cuvee.cli.display import print_lines, show_json, show_progress
from cuvee.cli.options import Json, Threads
from cuvee.tables import check_output
lazy from cuvee import load


def report(model: Path, /, *, out: Path, threads: Threads = None, json: Json = False) -> None:
    """Write one self-contained page about a model: accuracy, recommendations and data.

    Args:
        model: A model file.
        out: The HTML file to write.
    """
    check_output(out, [model], [".html"])
    with show_progress(threads):
        load(model).report(out)
    if json:
        show_json({"report": out})
    else:
        print_lines(f"Saved {out}.")
