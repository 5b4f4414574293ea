"""The read routes, without live changes."""

import polars as pl
import pytest
from fastapi.testclient import TestClient

from cuvee.serve import Watcher, create_app
from tests.serve.servers import get_items, get_json, open_app, recommend


@pytest.fixture(scope="module")
def client(rating_model, tmp_path_factory):
    rating_model.save(path := tmp_path_factory.mktemp("routes") / "model.cuvee")
    with open_app(path) as client:
        yield client


def test_responses_equal_the_library_s_results(client, rating_model):
    def get_entries(response):
        return get_json(response)["items"]

    model = rating_model
    expected = model.recommend(3, 4).drop("user").to_dicts()
    assert get_entries(client.get("/recommend?user=3&k=4")) == expected
    body = {"history": {"1": 5, "2": 1}, "exclude": [7], "k": 4}
    expected = model.recommend(**body).drop("user").to_dicts()
    assert get_entries(client.post("/recommend", json=body)) == expected
    assert get_entries(client.get("/similar?item=5")) == model.similar(5).to_dicts()
    assert get_entries(client.get("/explain?user=3&item=5")) == model.explain(3, 5).to_dicts()
    assert client.get("/similar?user=5").json()["users"] == model.similar(user=5).to_dicts()

    pairs = [{"user": 3, "item": 5, "time": "2020-02-01T00:00:00"}, {"item": "5"}]
    response = client.post("/predict", json={"pairs": pairs, "history": body["history"]})
    table = pl.DataFrame({"user": [3, -1], "item": [5, 5], "timestamp": [1_580_515_200, None]})
    expected = model.predict(table, history=body["history"]).tolist()
    assert get_json(response)["predictions"] == expected


def test_an_application_works_without_its_lifespan(rating_path, rating_model):
    client = TestClient(create_app(Watcher(rating_path)))
    for user in (3, 4):
        assert recommend(client, user=user) == rating_model.recommend(user)["item"].to_list()


@pytest.mark.parametrize(
    ("body", "is_popular"),
    [({"user": 3}, False), ({"user": 10**30}, True), ({"history": []}, True)],
)
def test_cold_start_is_marked(client, body, is_popular):
    assert client.post("/recommend", json=body).json()["popular"] is is_popular


def test_a_history_may_have_titles_and_reports_unknown_items(client):
    by_id = client.post("/recommend", json={"history": {"1": 5}}).json()
    by_title = client.post("/recommend", json={"history": {"Alien": 5, "Brasil": 1}}).json()
    assert "unknown" not in by_id
    assert by_title == by_id | {"unknown": ["Brasil"]}


def test_the_latest_rating_in_a_history_with_times_counts(client):
    older = {"item": 1, "value": 1, "time": "2020-02-01T00:00:00Z"}
    newer = {"item": 1, "value": 5, "time": 1_583_000_000}
    assert recommend(client, history=[newer, older]) == recommend(client, history=[newer])
    assert recommend(client, history=[newer, older]) != recommend(client, history=[older])


def test_a_history_is_never_a_path(client, rating_path):
    assert client.post("/recommend", json={"history": str(rating_path)}).status_code == 422
    assert client.post("/recommend", json={"history": [str(rating_path)]}).json()["popular"]


def test_get_routes_honour_their_filters(client):
    first, second, *rest = get_items(client.get("/recommend?user=3&k=5"))
    for query in (f"exclude={first},{second}", f"exclude={first}&exclude={second}", "offset=2"):
        assert get_items(client.get(f"/recommend?user=3&k=3&{query}")) == rest
    assert get_items(client.get(f"/recommend?user=3&only={second},{first}")) == [first, second]
    assert get_items(client.get("/recommend?user=3&repeats=1&only=Fly, The (1986)")) == [3]
    assert get_items(client.get("/recommend?user=3&only=")) == []
    assert get_items(client.get("/recommend?history=1,2")) == recommend(client, history=[1, 2])
    first, *rest = get_items(client.get("/similar?item=5&k=4"))
    assert get_items(client.get(f"/similar?item=5&k=3&exclude={first}")) == rest


def test_a_batch_equals_its_single_requests(client):
    requests = [{"user": user} for user in range(70)]
    requests += [{"history": [1, "x"], "k": 3}, {"history": [2], "k": 3}, {"user": "new", "k": 3}]
    requests += [{"user": 1, "only": []}, {"user": 1, "extra_history": {"9": 5}, "offset": 2}]
    results = get_json(client.post("/recommend/batch", json={"requests": requests}))["results"]
    for request, result in zip(requests, results, strict=True):
        # A filter bypasses the cache. The batch size changes float32 rounding.
        single = get_json(client.post("/recommend", json=request | {"exclude": ["none"]}))
        entries = [
            entry | {"score": pytest.approx(entry["score"], abs=1e-5)} for entry in single["items"]
        ]
        assert result == single | {"items": entries}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/recommend?user=3&exlude=5", "exlude: unknown query parameter"),
        ("/recommend?user=3&k=1&k=2", "k: the query parameter is given more than once"),
        ("/recommend?user=3&rules=x", "rules: "),
        ("/recommend?user=%ff", "UTF-8"),
        ("/similar?user=3&exclude=5", "exclude applies to similar items"),
        ("/similar", "either an item or a user"),
        ("/explain?user=3&item=5&only=5", "only: unknown"),
        ("/health?verbose=1", "verbose: unknown"),
    ],
)
def test_unused_query_parameters_are_rejected(client, url, cause):
    response = client.get(url)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/recommend", "{}", 422, "either a user or a history"),
        ("/recommend?k=5", '{"user": 1}', 422, "k: unknown query parameter"),
        ("/recommend", '{"user": 1, "k": 0}', 422, "k: "),
        ("/recommend", '{"user": 1, "kk": 1}', 422, "kk: "),
        ("/recommend", '{"user": "\\ud800"}', 422, "JSON"),
        ("/recommend", '{"history": {"1": NaN}}', 422, "finite"),
        ("/recommend", '{"history": {"1": 1e300}}', 422, "scale"),
        ("/recommend", '{"history": [{"item": 1, "tme": 1}]}', 422, "history.0.tme"),
        ("/recommend", '{"user": 1', 422, "JSON"),
        ("/recommend", f'{{"user": 1, "only": {[1] * 10_001}}}', 422, "10000"),
        ("/recommend", " " * (1 << 21), 413, "arge"),
        ("/recommend/batch", '{"requests": [{"user": 1}, {"history": {"1": 99}}]}', 422, "sts.1: "),
        ("/predict", '{"pairs": [{"item": 1}]}', 422, "give each pair a user"),
        ("/predict", '{"pairs": [{"user": 1, "item": 1, "time": "soon"}]}', 422, "pairs.0.time"),
        (
            "/predict",
            '{"pairs": [{"user": 1, "item": 1, "time": "0001-01-01T00:00:00+05:00"}]}',
            422,
            "pairs.0.time: the year must be",
        ),
        ("/explain", '{"user": 1, "item": "new-sku"}', 422, "new-sku"),
        ("/events", '{"user": 1, "item": 1}', 409, "--event-store"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_requests_name_their_cause(client, route, body, status, cause):
    response = client.post(route, content=body, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert cause in response.text


def test_a_body_that_any_web_page_could_send_is_rejected(client):
    response = client.post(
        "/recommend", content='{"user": 1}', headers={"content-type": "text/plain"}
    )
    assert "Content-Type" in response.json()["detail"]
