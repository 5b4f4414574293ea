"""A full fit of the source data does not restore erased users."""

import time

import polars as pl

import cuvee
from cuvee.event_store import Event, EventStore
from cuvee.models import EASE
from tests.ranking.test_update_events import FUTURE, LOG, PAST, fit_events, get_history, get_users


def test_the_command_keeps_the_erasures_of_the_file_that_it_replaces(tmp_path, cuvee_command):
    log_path, path, other_path = tmp_path / "log.csv", tmp_path / "model", tmp_path / "other"
    LOG.write_csv(log_path)
    fit_events(LOG).update(remove_users=[17]).save(path)
    command = "fit", log_path, "--recipe=fast", "--out"
    for _ in range(2):
        status, output, message = cuvee_command(*command, path)
        assert (status, "Left out 3 rows of erased users" in output + message) == (0, True)
        assert get_users(cuvee.load(path)) == [1, 2, 18]

    assert cuvee_command(*command, other_path, "--erasures-from", path)[0] == 0
    assert get_users(cuvee.load(other_path)) == [1, 2, 18]
    path.write_text("damaged")
    assert "No earlier erasures" in "".join(cuvee_command(*command, path)[1:])
    assert get_users(cuvee.load(path)) == [1, 2, 17, 18]


def test_only_events_after_an_erasure_return_from_the_data_and_the_store(tmp_path):
    earlier = fit_events(LOG).update(remove_users=[17, 18])
    log = pl.concat([LOG, pl.DataFrame({"user": [18], "item": [2], "time": [FUTURE]})])
    users = {"user": [1, 17, 18], "country": ["a", "b", "c"]}
    with EventStore(store_path := tmp_path / "events.db", create=True) as store:
        store.append_events([[Event("17", "1", PAST, 1.0), Event("9", "1", int(time.time()), 1.0)]])
    model = cuvee.fit(log, EASE(), users=users, event_store=store_path, erasures_from=earlier)
    assert get_users(model) == [1, 2, 9, 18]
    assert get_history(model, 18) == [(2,)]
    assert model.ratings.user_attributes.to_frame()["country"].to_list() == ["a", None, None, "c"]
    assert get_users(model.update(LOG)) == [1, 2, 9, 18]
