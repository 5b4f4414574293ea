"""The preview page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from cuvee.event_store import EventStore
from tests.serve.servers import (
    READ_KEY,
    TIMEOUT_SECONDS,
    get_json,
    open_app,
    post_events,
    run_server,
)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_clicks_change_the_list_and_are_not_stored(shop_model, shop_path, tmp_path):
    store_path = tmp_path / "events.db"
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with (
        run_server(shop_path, f"--event-store={store_path}", CUVEE_READ_KEYS=READ_KEY) as server,
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(http_credentials={"username": "", "password": READ_KEY})
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{server.client.base_url}/preview")
        expect(page.locator("#heading")).to_contain_text("Popular")

        page.fill("#user", "7")
        titles = page.locator("#recommendations .title")
        expected = shop_model.recommend(7)["title"].to_list()
        expect(titles).to_have_text(expected)
        expect(page.locator("#recommendations small").first).to_contain_text("Because of <b>")
        titles.first.click()
        expect(page.locator("#clicks strong")).to_have_text(expected[:1])
        expect(page.locator("#recommendations .entered").first).to_be_visible()
        expect(titles.first).not_to_have_text(expected[0])
        page.click("#clear")
        expect(titles).to_have_text(expected)
        titles.first.click()
        expect(titles.first).not_to_have_text(expected[0])
        page.click("#clicks .action")
        expect(titles).to_have_text(expected)
        expect(page.locator("#history .title")).to_have_count(10)

        page.fill("#search", "T</b> 61")
        expect(page.locator("#matches .title")).to_have_text(["<b>Product</b> 61"])
        page.click("#matches .action")
        expect(page.locator("#related .title")).to_have_text(
            shop_model.similar(61)["title"].to_list()
        )

        page.set_viewport_size({"width": 360, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("b").count() == 0
        assert not errors
        assert all(url.startswith(str(server.client.base_url)) for url in urls)
    with EventStore(store_path) as store:
        assert store.read_head().last_sequence == 0


def test_the_history_has_live_events_first_and_none_after_an_erasure(rating_path, tmp_path):
    with open_app(rating_path, event_store=tmp_path / "events.db") as client:
        assert get_json(client.get("/preview/history?user=7"))["count"] > 0
        client.delete("/users/7")
        for user in ("7", ""):
            assert get_json(client.get(f"/preview/history?user={user}")) == {
                "count": 0,
                "items": [],
            }
        post_events(
            client, {"user": 7, "item": 1, "value": 2}, {"user": 7, "item": 2, "value": 4.5}
        )
        assert get_json(client.get("/preview/history?user=7"))["items"] == [
            {"item": 2, "title": "Brazil (1985)", "rating": "4.5"},
            {"item": 1, "title": "Alien (1979)", "rating": "2"},
        ]
