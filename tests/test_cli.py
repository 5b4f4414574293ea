"""The main commands, end to end."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import cli
from tests.synthetic import make_ratings

RECIPE = "[members.svd]\ntype = 'SVD'\n[members.knn]\ntype = 'ItemKNN'\nafter = 'svd'\n"
DIVERGENT_RECIPE = "[members.svd]\ntype = 'SVD'\nlearning_rate = 50.0"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains ratings.csv (scale 0 to 100, string ids), and model.cuvee fitted on it."""
    directory, data = tmp_path_factory.mktemp("cli"), make_ratings(users=100, items=40)
    users, items = [f"{n:03}" for n in data.user], [f"film {n}" for n in data.item]
    table = pl.DataFrame({"user": users, "item": items, "rating": 25 * (data.value - 1)})
    table.write_csv(directory / "ratings.csv")
    (directory / "recipe.toml").write_text(RECIPE)
    files = [str(directory / name) for name in ("ratings.csv", "recipe.toml", "model.cuvee")]
    assert cli.run(["fit", files[0], "--recipe", files[1], "--out", files[2]]) == 0
    return directory


@pytest.fixture
def run_cli(directory, cuvee_command, monkeypatch):
    monkeypatch.chdir(directory)
    return lambda line: cuvee_command(*line.split())


def test_inspect_reports_counts_and_scale(run_cli):
    profile = json.loads(run_cli("inspect ratings.csv --json")[1])
    assert (profile["users"], profile["items"], profile["scale"]) == (100, 40, [0, 100])
    assert f"{profile['ratings']:,} ratings" in run_cli("inspect ratings.csv")[1]


def test_fit_reports_base_models_and_a_recipe_that_reproduces_the_model(run_cli, directory):
    status, stdout, stderr = run_cli(
        "fit ratings.csv --recipe recipe.toml --out again.cuvee --json"
    )
    result = json.loads(stdout)
    table = {row["model"]: row for row in result["table"]}
    assert status == 0 and "roughly" in stderr
    assert list(table) == ["global mean", "svd", "knn", "blend"]
    assert table["blend"]["rmse"] < 0.85 * table["global mean"]["rmse"]
    (directory / "recorded.toml").write_text(result["recipe"])
    assert "global mean" in run_cli("fit ratings.csv --recipe recorded.toml --out third.cuvee")[1]
    predictions = [
        cuvee.load(name).predict("ratings.csv") for name in ("model.cuvee", "third.cuvee")
    ]
    np.testing.assert_allclose(*predictions, atol=1e-3)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predict_preserves_row_order_and_never_returns_nan(run_cli, directory, suffix):
    rows = "user,item,note\n007,film 3,a\n7,film 3,b\n007,new,c\nnobody,new,d\n007,film 3,e\n"
    (directory / "pairs.csv").write_text(rows)
    status, _, stderr = run_cli(f"predict model.cuvee pairs.csv --out out.{suffix}")
    table = pl.read_parquet("out.parquet") if suffix == "parquet" else pl.read_csv("out.csv")
    known, cold_start, *_, repeated = table["prediction"]
    assert status == 0 and "3 of 5 rows have an unknown" in stderr
    assert table["note"].to_list() == list("abcde")
    assert known == repeated != cold_start
    assert table["prediction"].is_between(0, 100).all()


def test_predict_prints_json(run_cli):
    predictions = json.loads(run_cli("predict model.cuvee ratings.csv --json")[1])["predictions"]
    assert predictions == cuvee.load("model.cuvee").predict("ratings.csv").tolist()


def test_recommend_reads_user_and_history_files_with_custom_columns(run_cli, directory):
    (directory / "ids.csv").write_text("user\n007\n")
    file_result = run_cli("recommend model.cuvee --for-users ids.csv")
    assert (
        file_result == run_cli("recommend model.cuvee --user 007") and "007,film" in file_result[1]
    )
    (directory / "odd.csv").write_text("wie,was\n100,film 3\n")
    line = "recommend model.cuvee --history odd.csv --item-col was --rating-col wie"
    expected = cuvee.load("model.cuvee").recommend(history={"film 3": 100}).to_dicts()
    assert json.loads(run_cli(line + " --json")[1])["recommendations"] == expected
    only = run_cli("recommend model.cuvee --user 007 --repeats --only odd.csv --item-col was")[1]
    assert [row.split(",")[1] for row in only.splitlines()] == ["item", "film 3"]


def test_evaluate_keeps_unknown_rows_and_reports_them_separately(run_cli, directory):
    (directory / "test.csv").write_text("user,item,rating\n007,film 3,50\nnobody,film 3,100\n")
    result = json.loads(run_cli("evaluate model.cuvee test.csv --json")[1])
    errors = cuvee.load("model.cuvee").predict("test.csv") - [50, 100]
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result["unknown"] == pytest.approx({"rows": 1, "rmse": -errors[1], "mae": -errors[1]})


@pytest.mark.parametrize(
    ("line", "content", "cause"),
    [
        ("fit absent.csv --out m", "", "absent.csv"),
        ("fit bad.csv --out m", "user,item,rating\n", "no rows|empty"),
        ("fit bad.csv --out m", "user,item,rating\n1,1,4\n2,1,good\n3,2,5\n", "line 3"),
        ("fit ratings.csv --out m --rating-col stars", "", "stars"),
        ("fit ratings.csv --out m --recipe bset", "", "did you mean 'best'"),
        ("fit ratings.csv --out m --recipe bad.csv", "membres = 1", "membres"),
        ("fit ratings.csv --out m --recipe bad.csv", DIVERGENT_RECIPE, "SVD diverged"),
        ("fit ratings.csv --out m --holdout latest", "", "needs times"),
        ("fit ratings.csv --out m --threads 0", "", "threads"),
        ("fit ratings.csv --out ratings.csv", "", "overwrite the input"),
        ("fit ratings.csv --out absent/m", "", "no directory"),
        ("fit ratings.csv", "", "--out"),
        ("predict ratings.csv ratings.csv", "", "not a Cuvee model"),
        ("predict model.cuvee ratings.csv --out out.txt", "", r"\.csv or \.parquet"),
        ("predict model.cuvee bad.csv", "user,item,prediction\n1,1,1\n", "prediction"),
    ],
)  # fmt: skip
def test_invalid_input_prints_one_message_and_exits_with_status_2(
    run_cli, directory, line, content, cause
):
    (directory / "bad.csv").write_text(content)
    status, stdout, stderr = run_cli(line)
    assert (status, stdout) == (2, "")
    assert re.match(f"cuvee: .*({cause})", stderr.splitlines()[-1])
    assert not (directory / "m").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_leaves_the_previous_model_intact(directory):
    (directory / "long.toml").write_text("[members.a]\ntype = 'BayesianMF'\nepochs = 100000\n")
    original_bytes = (directory / "model.cuvee").read_bytes()
    line = "ratings.csv --recipe long.toml --out model.cuvee"
    command = [sys.executable, "-m", "cuvee", "fit", *line.split()]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "roughly" in line)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("cuvee: interrupted\n")
    assert process.returncode == 130
    assert (directory / "model.cuvee").read_bytes() == original_bytes


@pytest.mark.parametrize(
    "interrupting_code",
    [
        "class Finalised:\n    def __del__(self): send_sigint()\nFinalised()",
        "source = 'def load(): send_sigint(); print(1, flush=True)'\n"
        "exec(compile(source, 'llvmlite.py', 'exec'))\nload()",
    ],
    ids=["in a finaliser", "while LLVM loads a kernel"],
)
def test_ctrl_c_is_never_lost(interrupting_code):
    program = f"""
import signal, time
from cuvee.cli.interrupts import deliver_interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)
deliver_interrupts()
send_sigint = lambda: signal.raise_signal(signal.SIGINT)
{interrupting_code}
for _ in range(1000): time.sleep(0.01)
"""
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert completed.stderr.endswith("KeyboardInterrupt\n") and "ignored" not in completed.stderr
    assert completed.stdout == ("1\n" if "llvmlite" in interrupting_code else "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_on_standard_output_is_reported(directory):
    command = [sys.executable, "-m", "cuvee", "recommend", "model.cuvee"]
    with Path("/dev/full").open("w") as full_device:
        completed = subprocess.run(
            command, cwd=directory, stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert completed.returncode == 2 and completed.stderr.endswith("No space left on device\n")


def test_demo_prints_metrics_and_recommendations(cuvee_command, tmp_path):
    status, stdout, _ = cuvee_command("demo", "--out", tmp_path / "demo.cuvee")
    assert status == 0 and (tmp_path / "demo.cuvee").exists()
    assert "Aliens (1986)" in stdout.partition("Next item")[2].partition("Related")[0]
    assert "Return of the Jedi" in stdout.partition("a new item")[2]
    assert "global mean" in stdout and "For user 4" in stdout and "cuvee fit ratings.csv" in stdout
