"""`text_encoder`, with a real pretrained model. These tests need the neural extra and a network."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
lazy import sentence_transformers

import cuvee
from cuvee.compute.threads import limit_threads
from cuvee.models import ContentRidge
from cuvee.models.content.text_embeddings import TEXT_EMBEDDING_COLUMN, add_text_embeddings
from cuvee.models.content.text_encoder import TextEncoder
from cuvee.ranking import Lists
from cuvee.recommender.update import update_recommender

pytestmark = pytest.mark.neural

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RECIPE = cuvee.Recipe([ContentRidge()], lists=Lists(folds=0))
# No two titles share a word, so only their meaning groups them.
TITLES = ["guitar", "piano", "trumpet", "drums", "apple", "banana", "cherry", "mango"]
EVENTS = pl.DataFrame(
    [(user, user % 2 * 4 + item) for user in range(16) for item in range(4) if item != user // 4],
    ["user", "item"],
    orient="row",
)
ITEMS = pl.DataFrame({"item": range(11), "title": [*TITLES, "violin", "peach", None]})
VIOLIN, PEACH, UNTITLED = 8, 9, 10


@pytest.fixture(scope="module")
def model():
    return cuvee.fit(EVENTS, RECIPE, items=ITEMS, text_encoder=ENCODER)


@pytest.fixture(scope="module")
def reference_model():
    return sentence_transformers.SentenceTransformer(ENCODER, device="cpu")


@pytest.fixture(scope="module")
def encoder_directory(reference_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder")
    reference_model.save(str(directory), create_model_card=False)
    return directory


@pytest.fixture
def encoded_texts(monkeypatch):
    """The texts of each call of the encoder."""
    calls, encode_texts = [], TextEncoder.encode_texts

    def record_call(self, texts):
        calls.append(texts.to_list())
        return encode_texts(self, texts)

    monkeypatch.setattr(TextEncoder, "encode_texts", record_call)
    return calls


def get_embeddings(model):
    return model.ratings.item_attributes.embedding_columns[TEXT_EMBEDDING_COLUMN]


def test_cold_items_are_ranked_by_the_meaning_of_their_titles(model):
    for user, expected in (0, VIOLIN), (1, PEACH):
        assert model.recommend(user, k=1, only=[VIOLIN, PEACH])["item"].to_list() == [expected]


def test_embeddings_are_the_librarys_at_any_thread_count(reference_model):
    texts = pl.Series([f"{TITLES[n % 8]} {'very ' * (n % 5)}size {n % 90}" for n in range(120)])
    encoder, results = TextEncoder(ENCODER), []
    for threads in 1, 3:
        with limit_threads(threads):
            results.append(encoder.encode_texts(texts))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], reference_model.encode(texts.to_list()), atol=1e-5)


def test_an_item_without_text_has_no_embedding(model):
    assert np.flatnonzero(np.isnan(get_embeddings(model)[:, 0])).tolist() == [UNTITLED]


def test_update_encodes_only_new_and_changed_text(model, encoded_texts, reference_model, tmp_path):
    model.save(tmp_path / "model.cuvee")
    items = {"item": [1, 5, 11], "title": ["piano", "pineapple", "cello"]}
    updated = cuvee.load(tmp_path / "model.cuvee").update(items=items)
    assert encoded_texts == [TITLES[:4], ["pineapple", "cello"]]  # The first checks the model.
    expected = reference_model.encode(["pineapple", "cello"])
    np.testing.assert_allclose(get_embeddings(updated)[[5, 11]], expected, atol=1e-5)
    np.testing.assert_array_equal(get_embeddings(updated)[:5], get_embeddings(model)[:5])


def test_update_without_new_text_loads_no_encoder(model, monkeypatch):
    monkeypatch.delattr(TextEncoder, "__init__")
    updated = model.update({"user": [0], "item": [VIOLIN]}, items=ITEMS, remove_items=[0])
    np.testing.assert_array_equal(get_embeddings(updated), get_embeddings(model)[1:])


def test_a_later_update_encodes_what_a_server_left(model, encoded_texts):
    items = {"item": [5, 11], "title": ["pineapple", "cello"]}
    served = update_recommender(model, items=items, encode_text=False)
    assert encoded_texts == [] and np.isnan(get_embeddings(served)[[5, 11]]).all()
    expected = get_embeddings(model.update(items=items))
    np.testing.assert_array_equal(get_embeddings(served.update(EVENTS[:0])), expected)


def test_embeddings_of_another_model_are_all_replaced(model):
    attributes, expected = model.ratings.item_attributes, get_embeddings(model)
    other = replace(attributes, embedding_columns={TEXT_EMBEDDING_COLUMN: expected[:, ::-1]})
    actual = add_text_embeddings(other, ENCODER).embedding_columns[TEXT_EMBEDDING_COLUMN]
    np.testing.assert_array_equal(actual, expected)


def test_the_command_takes_a_relative_directory(
    model, encoder_directory, cuvee_command, tmp_path, monkeypatch
):
    EVENTS.write_csv(events_path := tmp_path / "events.csv")
    ITEMS.write_csv(items_path := tmp_path / "items.csv")
    (recipe_path := tmp_path / "recipe.toml").write_text(model.recipe_toml())
    monkeypatch.chdir(encoder_directory.parent)
    flags = "--items", items_path, "--recipe", recipe_path, "--out", tmp_path / "model.cuvee"
    status, _, stderr = cuvee_command(
        "fit", events_path, *flags, "--text-encoder", encoder_directory.name
    )
    assert status == 0, stderr
    loaded = cuvee.load(tmp_path / "model.cuvee")
    assert loaded.ratings.item_attributes.text_encoder == str(encoder_directory.resolve())
    np.testing.assert_array_equal(get_embeddings(loaded), get_embeddings(model))


def test_code_in_a_model_directory_does_not_run(encoder_directory, tmp_path):
    directory, marker_path = (
        shutil.copytree(encoder_directory, tmp_path / "model"),
        tmp_path / "ran",
    )
    (directory / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')\nclass Pooling: ...\n")
    modules = json.loads((directory / "modules.json").read_text())
    modules[1]["type"] = "custom.Pooling"
    (directory / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(cuvee.CuveeError, match="cannot load the text encoder"):
        TextEncoder(str(directory))
    assert not marker_path.exists()


@pytest.mark.parametrize("source", ["./missing", ""])
def test_a_missing_directory_is_rejected(source):
    with pytest.raises(cuvee.CuveeError, match="is not a directory"):
        cuvee.fit(EVENTS, RECIPE, items=ITEMS, text_encoder=source)


@pytest.mark.parametrize("items", [None, {"item": [0, 1], "price": [1.5, 2.5]}])
def test_items_without_text_are_rejected(items):
    with pytest.raises(cuvee.CuveeError, match="needs the items' titles"):
        cuvee.fit(EVENTS, RECIPE, items=items, text_encoder=ENCODER)
