"""The routes against their OpenAPI description, with generated requests."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.serve.servers import open_app

OPERATIONS = [
    "GET /recommend",
    "POST /recommend",
    "POST /recommend/batch",
    "GET /similar",
    "POST /similar",
    "GET /explain",
    "POST /explain",
    "POST /predict",
    "GET /rules",
    "PUT /rules",
    "POST /events",
    "POST /items",
    "DELETE /users/{user}",
    "GET /health",
    "GET /ready",
    "GET /metrics",
]


@pytest.fixture(scope="module")
def client(rating_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("openapi")
    rating_model.save(directory / "model.cuvee")
    with open_app(directory / "model.cuvee", event_store=directory / "events.db") as client:
        yield client


@pytest.fixture(scope="module")
def description(client):
    return client.get("/openapi.json").json()


def test_every_route_is_described(client, description):
    paths = description["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == {*OPERATIONS}
    assert client.get("/docs").status_code == 200


@pytest.mark.parametrize("name", OPERATIONS)
def test_responses_match_the_description(client, description, name):
    method, path = name.split()
    operation = schemathesis.openapi.from_dict(description)[path][method]
    statuses = description["paths"][path][method.lower()]["responses"]

    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(), st.sampled_from([None, 3, "new"]))
    def send_request(case, user):
        # Generated ids are unknown, and most generated requests have both a user and a history.
        arguments = case.body if isinstance(case.body, dict) else dict(case.query or {})
        if user is not None and path in ("/recommend", "/explain", "/similar"):
            arguments.pop("history", None)
            arguments |= {"user": user} | ({"item": 5} if path == "/explain" else {})
        source = "json" if method in ("POST", "PUT") else "params"
        response = client.request(method, case.formatted_path, **{source: arguments})
        assert response.status_code < 500
        assert str(response.status_code) in statuses, response.text
        operation.validate_response(response, case=case)

    send_request()
