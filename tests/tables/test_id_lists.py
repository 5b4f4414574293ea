"""Lists of ids, stock columns and per-user filters."""

import polars as pl
import pytest

from cuvee.errors import CuveeError
from cuvee.tables.id_lists import read_ids, read_item_filter


@pytest.fixture
def write_file(tmp_path):
    def write_text(text):
        (tmp_path / "list.csv").write_text(text)
        return tmp_path / "list.csv"

    return write_text


def to_texts(ids):
    return ids.cast(pl.String).to_list()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("17\n18\n", {}),
        ("17,\n18,\n", {}),
        ("id\n17\n18\n", {}),
        ("id,customer_id,requested\n1,17,2025-01-01\n2,18,2025-01-02\n", {}),
        ("ID;Customer;Email\n1;17;a@b.c\n2;18;d@e.f\n", {}),
        ("id,requested\n17,2025-01-01\n18,2025-01-02\n", {}),
        ("1,17\n2,18\n", {"user_col": 2}),
        ("id,subject\n1,17\n2,18\n", {"column_hint": "subject"}),
        ("id,user_id\n1,17\n2,18\n", {"column_hint": "id"}),
    ],
)
def test_the_user_column_wins_over_a_row_id(write_file, text, options):
    assert to_texts(read_ids(write_file(text), of="user", **options)) == ["17", "18"]


@pytest.mark.parametrize(
    "text",
    [
        "17,18,19\n",
        "ann,bob,cy\n",
        "1,17\n2,18\n",
        "id,email\n1,a@b.c\n",
        "ticket,date\n1,2025-01-01\n",
        "item\n17\n",
    ],
)
def test_an_ambiguous_list_of_users_is_rejected(write_file, text):
    with pytest.raises(CuveeError, match="--user-col"):
        read_ids(write_file(text), of="user")


@pytest.mark.parametrize("text", ["17,18,19\n", "A1,B2,C3\n", "40,3\n41,0\n", "user\n17\n"])
def test_an_ambiguous_list_of_items_is_rejected(write_file, text):
    with pytest.raises(CuveeError, match="--item-col"):
        read_item_filter(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "item,in_stock\n39,f\n40,t\n41,\n",
        "id,product_id,quantity\n1,40,3\n2,41,0\n",
        "id,title,stock\n40,Mug,3\n41,Pan,-1\n",
        "sku,sold_out\n40,\n41,yes\n",
        "sku,is_out_of_stock\n40,0\n41,1\n",
        "sku,Variant Inventory Qty\n40,2\n41,0\n",
        "sku,In stock?,Stock\n40,1,\n41,1,0\n42,0,\n",
        "sku,stock_status\n40,onbackorder\n41,outofstock\n",
        "sku,stock,min_stock\n40,2,0\n41,0,5\n",
        "sku,available_from\n40,2025-01-01\n",
        "40,Mug\n",
    ],
)
def test_only_items_in_stock_are_allowed(write_file, text):
    item_filter = read_item_filter(write_file(text), in_stock=True)
    assert (to_texts(item_filter.items), item_filter.users) == (["40"], None)


@pytest.mark.parametrize(
    "text",
    [
        "sku,stock\n40,plenty\n41,0\n",
        "sku,warehouse_stock\n40,1\n41,0\n",
        "sku,status\n40,live\n41,Sold out\n",
    ],
)
def test_a_doubtful_stock_column_is_rejected_unless_it_is_disabled(write_file, text):
    with pytest.raises(CuveeError, match="--count-col"):
        read_item_filter(write_file(text), in_stock=True)
    item_filter = read_item_filter(write_file(text), in_stock=True, count_col="none")
    assert to_texts(item_filter.items) == ["40", "41"]


def test_the_stock_column_can_be_named(write_file):
    path = write_file("sku,depot\n40,1\n41,0\n")
    assert to_texts(read_item_filter(path, in_stock=True, count_col="depot").items) == ["40"]


def test_an_empty_file_cannot_list_the_allowed_items(write_file):
    with pytest.raises(CuveeError, match="is empty"):
        read_item_filter(write_file(""), in_stock=True)
    assert len(read_item_filter(write_file("")).items) == 0
    assert len(read_item_filter(write_file("item,stock\n"), in_stock=True).items) == 0


def test_a_user_column_makes_a_filter_per_user(write_file):
    path = write_file("item,customer,stock\nx,ann,1\ny,bob,0\nz,,1\n")
    item_filter = read_item_filter(path, in_stock=True)
    assert (item_filter.users.to_list(), item_filter.items.to_list()) == (["ann"], ["x"])
    assert item_filter.listed_users.to_list() == ["ann", "bob"]
    assert read_item_filter(path, user_col="none").users is None
