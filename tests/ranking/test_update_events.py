"""After any updates, a model holds exactly the events that it should."""

import sqlite3
import threading
import time
import unicodedata
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import CuveeError, cli
from cuvee.data.ratings import EPOCH
from cuvee.event_store import Event, EventStore
from cuvee.models import EASE, SVD
from cuvee.recommender.update import merge_event_store

PAST, FUTURE = 1_700_000_000, int(time.time()) + 10**6
LOG = pl.DataFrame(
    [(user, item, PAST + 100 * user + item) for user in (1, 2, 17, 18) for item in (3, 1, 2)],
    ["user", "item", "time"],
    orient="row",
)


def fit_events(source, **options):
    return EASE().fit(cuvee.read(source, kind="events", **options))


def get_history(model, user, *columns):
    """Return the user's events in order, as tuples of the item and of `columns`."""
    events = model.ratings.to_events()
    events = events.take(events.user == model.ratings.users.encode([user])[0])
    items = model.ratings.items.decode(events.item)
    return list(zip(items, *(getattr(events, name).tolist() for name in columns), strict=True))


def get_users(model):
    return model.ratings.users.external_ids.to_list()


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write_text


@pytest.fixture(scope="module")
def model():
    return fit_events(LOG)


ID_POOLS = [
    [1, 2, 3, 17],
    [5, 2**63 - 1, 2**63, 2**64 - 1],
    [-4, 0, 2**63 + 1, 2**64 + 7],
    [7, "007", "x", "caf\u00e9"],
]


def spell_id(rng, external_id):
    """Return one of the equivalent spellings of an id."""
    if isinstance(external_id, str):
        return unicodedata.normalize(rng.choice(["NFC", "NFD"]), external_id)
    return [external_id, str(external_id), f"{external_id}.0"][rng.choice(3, p=[0.6, 0.2, 0.2])]


def normalize_id(external_id):
    return unicodedata.normalize("NFC", str(external_id)).removesuffix(".0")


@pytest.mark.parametrize("kind", ["events", "ratings"])
@pytest.mark.parametrize("seed", range(8))
def test_a_model_holds_what_a_dictionary_would(seed, kind, tmp_path):
    rng = np.random.default_rng(seed)
    users, items = ID_POOLS[seed % 4], ID_POOLS[(seed + seed // 4) % 4]
    expected, erased_users = Counter(), set()

    def draw_rows(count, pool_size):
        return [
            (users[user], items[item], int(rng.integers(1, 3)), int(rng.choice(times)))
            for user, item in rng.integers(pool_size, size=(count, 2)).tolist()
            for times in [[PAST, PAST + 1, PAST + 2] + [FUTURE] * (user == 0 or step == 7)]
        ]

    def to_source(rows):
        rows = [(spell_id(rng, user), spell_id(rng, item), *rest) for user, item, *rest in rows]
        names = ["user", "item", "count" if kind == "events" else "rating", "time"]
        if rng.random() < 0.5 and rows:
            return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
        lines = (",".join(map(str, row)) + "\n" for row in [names, *rows])
        (tmp_path / "rows.csv").write_text("".join(lines), "utf-8")
        return tmp_path / "rows.csv"

    def add_rows(rows):
        nonlocal expected
        rows = [row for row in rows if row[0] not in erased_users or row[3] == FUTURE]
        if kind == "events":
            expected |= Counter(rows)  # An overlap counts once.
        else:
            ordered = sorted([*expected, *rows], key=lambda row: row[3])
            expected = Counter({row[:2]: row for row in ordered}.values())

    # The first user and the last pair are never removed, so the model is never empty.
    step, anchor_rows = 0, [(users[0], 99, 1, PAST), (users[0], 98, 2, PAST)]
    add_rows(rows := draw_rows(5, 2) + anchor_rows)
    config = EASE() if kind == "events" else SVD(factors=2, epochs=1)
    model = config.fit(cuvee.read(to_source(rows), kind=kind))
    for step in range(8):
        removed_users = [user for user in users[1:] if step < 7 and rng.random() < 0.15]
        removed_items = [item for item in items if rng.random() < 0.15]
        add_rows(rows := draw_rows(rng.integers(7), 4))
        erased_users.update(removed_users)
        for row in list(expected):
            if row[0] in removed_users or row[1] in removed_items:
                del expected[row]
        model.update(
            to_source(rows),
            remove_users=[spell_id(rng, user) for user in removed_users],
            remove_items=[spell_id(rng, item) for item in removed_items],
        ).save(tmp_path / "model")
        model = cuvee.load(tmp_path / "model")

        data, events = model.ratings, model.ratings.to_events()
        actual = zip(
            map(normalize_id, data.users.decode(events.user)),
            map(normalize_id, data.items.decode(events.item)),
            events.value.tolist(),
            (events.time.astype(np.int64) + EPOCH).tolist(),
            strict=True,
        )
        assert Counter(actual) == {
            (str(u), str(i), v, t): n for (u, i, v, t), n in expected.items()
        }
        absent_users = erased_users - {row[0] for row in expected}
        assert (data.users.encode(removed_users) < 0).all()
        assert step == 7 or (data.users.encode(absent_users) < 0).all()


def test_ids_beyond_int64_stay_integers(write_file):
    large_ids = [2**63 + 1, 2**63 + 2]
    model = fit_events(write_file("log.csv", f"user,item\n{large_ids[0]},1\n{large_ids[1]},2\n"))
    updated = model.update(write_file("today.csv", "user,item\n5,1\n"))
    assert get_users(updated) == [5, *large_ids]
    assert get_users(updated.update(remove_users=large_ids[0])) == [5, large_ids[1]]


def test_an_erasure_file_removes_the_users_that_it_names(model, write_file):
    requests = write_file("requests.csv", "id,customer_id\n1,17\n2,18\n")
    assert get_users(model.update(remove_users=requests)) == [1, 2]
    rows = {"buyer_ref": [5], "item": [1]}
    requests = write_file("requests.csv", "id,buyer_ref\n1,17\n")
    updated = model.update(rows, remove_users=requests, user_col="buyer_ref")
    assert get_users(updated) == [1, 2, 5, 18]
    for source in (write_file("a.txt", "17,18,19\n"), write_file("b.txt", "17 18\n"), "17,18"):
        with pytest.raises(CuveeError, match="one id per line"):
            model.update(remove_users=source)


def test_an_erased_user_returns_only_with_later_events(model):
    erased = model.update(remove_users=[17, 404])
    unseen_rows = {"user": [17, 404], "item": [1, 1], "time": [PAST + 10**6] * 2}
    for rows in (LOG, LOG.drop("time"), unseen_rows):
        assert get_users(erased.update(rows)) == [1, 2, 18]
    returned = erased.update(
        pl.concat([LOG, LOG.filter(user=17, item=2).with_columns(time=pl.lit(FUTURE, pl.Int64))])
    )
    assert get_history(returned.update(LOG), 17, "time") == [(2, FUTURE - EPOCH)]


def test_an_erased_id_is_not_in_the_model_file(tmp_path):
    log = LOG.with_columns(user=pl.format("person-{}-id", "user"))
    fit_events(log).update(remove_users="person-17-id").update(log).save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert b"person-18-id" in content
    assert b"person-17-id" not in content


@pytest.mark.parametrize("log", [LOG, LOG.drop("time")], ids=["times", "no times"])
def test_a_file_without_times_is_applied_once(log, write_file, tmp_path):
    monday = write_file("monday.csv", "user,item\n9,1\n9,2\n")
    tuesday = write_file("tuesday.csv", "user,item\n9,1\n")
    fit_events(log).update(monday).update(tuesday).save(tmp_path / "model")
    model = cuvee.load(tmp_path / "model")
    assert model.ratings.value[model.ratings.user == 2].tolist() == [2, 1]
    for path in (monday, tuesday, write_file("copy.tsv", "item\tuser\n2\t9\n1\t9\n")):
        assert model.update(path).ratings is model.ratings
    assert model.update({"user": [9], "item": [1]}).ratings.value.sum() == log.height + 4


def test_the_training_file_is_not_added_again(write_file):
    path = write_file("log.csv", LOG.drop("time").write_csv())
    assert fit_events(path).update(path).ratings.value.max() == 1


def test_a_model_of_format_1_recognizes_its_events_and_erases_users(tmp_path):
    model = cuvee.load(Path(__file__).parents[1] / "store" / "format_1" / "events.cuvee")
    data, events = model.ratings, model.ratings.to_events()
    log = {
        "user": data.users.decode(events.user),
        "item": data.items.decode(events.item),
        "count": events.value,
        "time": events.time.astype(np.int64) + EPOCH,
    }
    assert model.update(log).ratings is data
    model.update(remove_users=get_users(model)[0]).update(log).save(tmp_path / "model")
    updated = cuvee.load(tmp_path / "model")
    assert get_users(updated) == get_users(model)[1:]
    assert len(updated.ratings.to_events()) == np.count_nonzero(events.user)


def test_order_among_equal_times_is_kept():
    model = fit_events(LOG.with_columns(time=PAST))
    updated = model.update({"user": [1, 1], "item": [9, 8], "time": [PAST, PAST]})
    assert get_history(updated, 1) == [(3,), (1,), (2,), (9,), (8,)]


def test_positions_order_and_identify_events():
    model = fit_events({"user": [1, 1, 2], "item": [5, 6, 5], "position": [1, 1, 1]})
    updated = model.update({"user": [1, 1], "item": [6, 6], "position": [1, 2]})
    updated = updated.update({"user": [1, 3, 1], "item": [7, 8, 8], "time": [PAST + 1, PAST, PAST]})
    updated = updated.update({"user": [1, 1], "item": [3, 4]})
    events = updated.ratings.event_log
    assert get_history(updated, 1) == [(5,), (6,), (6,), (8,), (7,), (3,), (4,)]
    assert events.step_index[events.user == 0].tolist() == [0, 0, 1, 2, 3, 4, 4]


def test_sessions_and_guests_are_merged():
    columns = ["user", "session_id", "item", "time"]
    rows = [(1, "a", 5, PAST), (None, "b", 5, PAST), (None, "b", 6, PAST), (2, "c", 6, PAST)]
    new_rows = [(1, "a", 6, PAST + 9000), (None, "d", 4, PAST), (None, "d", 5, PAST)]
    model = fit_events(pl.DataFrame(rows, columns, orient="row"), session_col="session_id")
    updated = model.update(pl.DataFrame(new_rows + rows[1:], columns, orient="row"))
    updated = updated.update({"user": [1], "item": [4], "time": [PAST + 9001]}, remove_items=[])
    log, guests = updated.ratings.event_log, updated.ratings.guests
    assert log.session_index[log.user == 0].tolist() == [0, 0, 1]
    assert list(zip(guests.user, guests.items.decode(guests.item), strict=True)) == [
        (0, 5),
        (0, 6),
        (1, 4),
        (1, 5),
    ]
    assert len(updated.update(remove_items=[5]).ratings.guests) == 2


def test_events_of_different_types_are_not_duplicates():
    model = fit_events(LOG.with_columns(event=pl.lit("view")))
    purchases = LOG.filter(user=1, item=1).with_columns(event=pl.lit("buy"))
    assert model.update(purchases).update(purchases).ratings.value.sum() == LOG.height + 1
    # An event that was stored without a type may be any of them.
    assert fit_events(LOG).update(purchases).ratings.value.sum() == LOG.height


@pytest.mark.parametrize("first_row", [0, 1])
@pytest.mark.parametrize(("quantity", "expected"), [(-1, [(1, 2)]), (-3, [])])
def test_a_return_cancels_a_stored_purchase_once(first_row, quantity, expected):
    log = LOG.with_columns(quantity=3)
    rows = [(1, 1, PAST + 101, 3), (1, 1, PAST + 9999, quantity)][first_row:]
    rows = pl.DataFrame(rows, log.schema, orient="row")
    model = fit_events(log).update(rows)
    assert get_history(model, 1, "value") == [*expected, (2, 3), (3, 3)]
    assert model.update(rows).ratings is model.ratings
    refitted = fit_events(pl.concat([log, rows.tail(1)]))
    assert refitted.update(rows).ratings is refitted.ratings


def test_a_dislike_is_not_taken_for_a_return():
    log = LOG.with_columns(event=pl.lit("buy"), quantity=2)
    model = fit_events(log, event_weights="buy=5,dislike=-3")
    rows = {"user": [1, 1], "item": [1, 2], "event": ["buy", "dislike"], "quantity": [-1, 1]}
    model = model.update(rows | {"time": [PAST + 9999] * 2})
    assert get_history(model, 1, "value") == [(1, 5), (2, 10), (3, 10), (2, -3)]


def test_event_weights_are_inherited(write_file, tmp_path):
    log = LOG.with_columns(event=pl.lit("view"))
    fit_events(log, event_weights="view=1,buy=5,dislike=0").save(tmp_path / "model")
    model = cuvee.load(tmp_path / "model").update(remove_users=2)
    path = write_file("today.csv", "user,item,event\n9,1,buy\n9,2,view\n9,3,dislike\n")
    assert get_history(model.update(path), 9, "value") == [(1, 5), (2, 1)]
    overridden = model.update(path, event_weights="view=0,buy=2,dislike=0")
    assert get_history(overridden, 9, "value") == [(1, 2)]
    assert get_history(model.update({"user": [9], "item": [1]}), 9, "value") == [(1, 1)]


def test_file_options_are_inherited_where_they_apply(write_file):
    options = {"user_col": 2, "item_col": 1, "rating_col": 3, "not_rated": 99, "header": False}
    options |= {"separator": "!", "encoding": "cp1251"}
    path = write_file("log.txt", "Жизнь!1!5\nЮля!1!1\nЖизнь!2!3\n", "cp1251")
    model = SVD(factors=2, epochs=1).fit(cuvee.read(path, **options))
    for source in (
        write_file("today.txt", "Щи!9!4\nЖизнь!9!99\n", "cp1251"),
        write_file("today.csv", "user,item,rating\n9,Щи,4\n9,Жизнь,99\n", "cp1251"),
        {"user": [9, 9], "item": ["Щи", "Жизнь"], "rating": [4, 99]},
    ):
        assert get_history(model.update(source), 9, "value") == [("Щи", 4)]


def test_the_query_is_inherited_by_a_source_that_has_its_tables(write_file, tmp_path):
    query = "SELECT customer AS user, sku AS item FROM orders WHERE status = 'paid'"
    orders = "customer,sku,status\n{0},1,paid\n{0},2,open\n1,3,paid\n"
    model = fit_events(write_file("orders.csv", orders.format(2)), query=query)
    with closing(sqlite3.connect(tmp_path / "shop.db", autocommit=True)) as connection:
        connection.execute("CREATE TABLE orders (customer, sku, status)")
        connection.execute("INSERT INTO orders VALUES (9, 1, 'paid'), (9, 2, 'open')")
    for source in (
        write_file("orders.csv", orders.format(9)),
        tmp_path / "shop.db",
        write_file("today.csv", "user,item\n9,1\n"),
    ):
        assert get_history(model.update(source), 9) == [(1,)]


def test_read_options_require_a_table(model):
    with pytest.raises(CuveeError, match="user_col require a table"):
        model.update(remove_users=[17], user_col="customer")


def test_concurrent_updates_of_one_file_are_both_applied(model, write_file, tmp_path, monkeypatch):
    path, today = tmp_path / "model", write_file("today.csv", "user,item\n9,1\n")
    model.save(path)
    has_loaded, is_waiting = threading.Event(), threading.Event()
    update = cuvee.Recommender.update

    def update_after_contention(self, *arguments, **options):
        has_loaded.set()
        assert is_waiting.wait(60), "the second command did not wait for the lock"
        return update(self, *arguments, **options)

    monkeypatch.setattr(cuvee.Recommender, "update", update_after_contention)
    monkeypatch.setattr("cuvee.progress.log_message", lambda _: is_waiting.set())
    with ThreadPoolExecutor() as pool:
        command = ["update", str(path), "--out", str(path)]
        erasure = pool.submit(cli.run, [*command, "--remove-user", "17"])
        assert has_loaded.wait(60)
        assert (cli.run([*command, str(today)]), erasure.result()) == (0, 0)
    assert get_users(cuvee.load(path)) == [1, 2, 9, 18]
    assert sorted(tmp_path.iterdir()) == [path, today]


def test_an_event_store_is_applied_exactly_once(model, tmp_path, cuvee_command):
    path, store_path = tmp_path / "model", tmp_path / "events.db"
    model.save(path)
    command = "update", path, "--event-store", store_path, "--out", path
    with EventStore(store_path, create=True) as store:
        store.append_events([[Event("9", "1", PAST, 2.0)] * 2 + [Event("17", "1", PAST, 1.0)]])
        store.erase_user("17")
        store.erase_user("18")
        store.append_events([[Event("18", "2", int(time.time()), 1.0)]])
        store.update_items({"77": {"title": "New"}})
        assert cuvee_command(*command)[0] == cuvee_command(*command)[0] == 0
        store.append_events([[Event("9", "1", PAST, 2.0)]])
    assert cuvee_command(*command)[0] == 0

    refitted, state = merge_event_store(model.ratings, store_path)
    updated = cuvee.load(path).update(LOG)
    assert get_users(updated) == refitted.users.external_ids.to_list() == [1, 2, 9, 18]
    assert get_history(updated, 9, "value") == [(1, 2)] * 3
    assert get_history(updated, 18) == [(2,)]
    assert updated.catalogue.encode(["New"]).tolist() == [3]
    assert state.event_cursors == updated.update_state.event_cursors


@pytest.mark.parametrize("option", ["remove_users", "remove_items"])
def test_the_name_of_a_file_is_not_taken_as_an_unknown_id(model, write_file, option):
    path = write_file("ids.txt", "1\n")
    with pytest.raises(CuveeError, match="names a file"):
        model.update(**{option: str(path)})
    assert len(model.update(**{option: path}).ratings) < len(model.ratings)


def test_a_history_inherits_the_event_weights_of_the_fit(write_file):
    options = {"event_weights": "view=0,buy=2,dislike=-3", "event_col": "what"}
    model = fit_events(LOG.with_columns(what=pl.lit("buy")), **options)
    for text, expected in [
        ("item,what\n1,buy\n2,dislike\n3,view\n", [2, -3]),
        ("item\n1\n2\n", [1, 1]),
        ("", []),
    ]:
        assert model.read_histories(write_file("history.csv", text)).value.tolist() == expected
    history = {"item": [1, 2], "what": ["buy", "view"]}
    assert model.read_histories(history).value.tolist() == [2]
    assert model.read_histories(history, event_weights="buy=5,view=1").value.tolist() == [5, 1]
