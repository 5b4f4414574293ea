"""The greedy selection under business rules, against a plain Python form."""

import math
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuvee
from cuvee.compute.selection import select_top_k
from cuvee.data.catalogue import Catalogue
from cuvee.ranking.rules import BusinessRules, RuleCompiler, load_rules

ITEM_COUNT = 300
ITEMS = pl.DataFrame({"item": range(ITEM_COUNT)}).with_columns(
    category=pl.format("c{}", pl.col("item") % 7),
    tags=pl.format("a{}|b{}", pl.col("item") % 2, pl.col("item") % 11),
    price=pl.col("item") % 20 + 0.5,
    in_stock=pl.col("item") % 5 != 4,
)
VALUES = {
    "category": [{item % 7} for item in range(ITEM_COUNT)],
    "tags": [{item % 2 - 2, item % 11} for item in range(ITEM_COUNT)],
}


def is_new(item):
    return item >= 280


@pytest.fixture(scope="module")
def compiler():
    """Items from 280 first sell on the last day, or never."""
    items = np.arange(290)
    events = {"user": items % 9, "item": items, "timestamp": 1_600_000_000 + 10**7 * is_new(items)}
    data = cuvee.read(pl.DataFrame(events), items=ITEMS)
    return RuleCompiler(data, Catalogue.from_ratings(data))


def select_items(compiled, scores, k):
    if compiled.excluded_mask is not None:
        scores = np.where(compiled.excluded_mask, -np.inf, scores)

    def rank_items(depth, allowed_mask):
        allowed = True if allowed_mask is None else allowed_mask
        return select_top_k(np.where(allowed, scores, -np.inf), depth)

    lists = compiled.select_top_k(rank_items, k)
    rows, columns = np.nonzero(lists.items >= 0)
    assert (lists.scores[rows, columns] == scores[rows, lists.items[rows, columns]]).all()
    return [row[row >= 0].tolist() for row in lists.items]


def select_items_plainly(rules, order, k):
    """The documented procedure, over the whole order."""
    pins = {pin.position: pin.item for pin in rules.pins if pin.item in order}
    share, listed = rules.new_items.share if rules.new_items else 0, []

    def compute_cost(rank, item):
        cost = rank / math.prod(rule.factor for rule in rules.boosts if item in rule.items)
        if rules.diversity:
            is_similar = rank > 100 or any(item % 7 == other % 7 for other in listed)
            cost *= 100 ** (is_similar * rules.diversity.weight / (1 - rules.diversity.weight))
        return cost

    def find_best(candidates):
        taken = [*listed, *pins.values()]
        for cap in rules.caps:
            values = VALUES[cap.attribute]
            counts = Counter(value for item in taken for value in values[item])
            full = {value for value, count in counts.items() if count >= cap.max_items}
            candidates = [
                None if item is None or values[item] & full else item for item in candidates
            ]
        ranked = [pair for pair in enumerate(candidates, 1) if pair[1] not in (None, *taken)]
        return min(ranked, key=lambda pair: compute_cost(*pair), default=(0, None))[1]

    for position in range(1, k + 1):
        best = None
        if position not in pins:
            # The most new items that the list could hold, were this position given to an old one.
            plan = [*map(is_new, listed), False]
            plan += [
                is_new(pins[later]) if later in pins else True for later in range(position + 1, 13)
            ]
            if any(sum(plan[:n]) < int(share * n + 1e-9) for n in (position, *pins)):
                best = find_best([item for item in order if is_new(item)])
            best = find_best(order) if best is None else best
        if best is None and not pins:
            break
        listed.append(pins.pop(min(pins)) if best is None else best)
    return listed


@st.composite
def draw_rules(draw):
    item_lists = st.lists(st.integers(0, ITEM_COUNT - 1), max_size=60)
    caps = st.fixed_dictionaries(
        {"attribute": st.sampled_from(list(VALUES)), "max_items": st.integers(2, 5)}
    )
    boosts = st.fixed_dictionaries({"items": item_lists, "factor": st.sampled_from([0.25, 2, 32])})
    pinned_items = draw(st.lists(st.sampled_from([3, 10, 285, 299]), max_size=2, unique=True))
    positions = draw(st.permutations(range(1, 13)))
    return BusinessRules(
        never=[item for item in draw(item_lists) if item not in pinned_items],
        filters=[{"attribute": "price", "max": draw(st.sampled_from([1, 11, 20]))}],
        caps=draw(st.lists(caps, max_size=2)),
        boosts=draw(st.lists(boosts, max_size=2)),
        pins=[{"item": item, "position": positions[n]} for n, item in enumerate(pinned_items)],
        diversity=draw(st.sampled_from([None, {"weight": 0.3, "attribute": "category"}])),
        new_items=draw(st.sampled_from([None, {"share": 0.2}, {"share": 0.7}])),
    )


@settings(max_examples=120)
@given(rules=draw_rules(), k=st.integers(1, 25), seed=st.integers(0, 99))
def test_selection_equals_the_plain_form_and_satisfies_every_rule(compiler, rules, k, seed):
    random = np.random.default_rng(seed)
    scores = random.random((2, ITEM_COUNT), np.float32)
    scores[0] -= np.arange(ITEM_COUNT) % 7  # One category fills the top, so the search must deepen.
    scores[random.random(scores.shape) < 0.1] = -np.inf
    compiled = compiler.compile_rules(rules)
    lists, longer_lists = (select_items(compiled, scores, depth) for depth in (k, 3 * k))
    for row, listed in enumerate(lists):
        order = [
            item
            for item in np.argsort(-scores[row], kind="stable").tolist()
            if scores[row, item] > -np.inf
            and item not in rules.never
            and item % 20 + 0.5 <= rules.filters[0].max
        ]
        assert listed == select_items_plainly(rules, order, k) == longer_lists[row][:k]
        assert len(set(listed)) == len(listed) and set(listed) <= set(order)
        for cap in rules.caps:
            counts = Counter(value for item in listed for value in VALUES[cap.attribute][item])
            assert max(counts.values(), default=0) <= cap.max_items
        if not rules.caps:
            assert len(listed) == min(k, len(order))


def test_each_rule_has_its_documented_effect(compiler):
    def select_from_ascending_ids(k=6, **rules):
        scores = -np.arange(ITEM_COUNT, dtype=np.float32)[None]
        return select_items(compiler.compile_rules(rules), scores, k)[0]

    select = select_from_ascending_ids
    assert select(never=[1, "unknown"]) == [0, 2, 3, 4, 5, 6]
    assert select(filters=[{"attribute": "Category", "any_of": " C1"}]) == [1, 8, 15, 22, 29, 36]
    assert select(filters=[{"attribute": "tags", "none_of": ["a0", "b3"]}], k=3) == [1, 5, 7]
    assert select(filters=[{"attribute": "price", "min": 2.5, "max": 3.5}], k=3) == [2, 3, 22]
    assert select(filters=[{"attribute": "in_stock", "any_of": False}], k=2) == [4, 9]
    assert select(caps=[{"attribute": "tags", "max_items": 2}]) == [0, 1, 2, 3]
    assert select(boosts=[{"items": [24], "factor": 10}]) == [0, 1, 24, 2, 3, 4]
    demotion = {"where": {"attribute": "category", "any_of": "c0"}, "factor": 0.4}
    assert select(boosts=[demotion]) == [1, 0, 2, 3, 4, 5]
    assert select(pins=[{"item": 0, "position": 3}]) == [1, 2, 0, 3, 4, 5]
    assert select(new_items={"share": 0.4}) == [0, 1, 280, 2, 281, 3]
    assert select(new_items={"share": 1, "max_age_days": 365}) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"filter": []}, "no setting 'filter'; did you mean 'filters'"),
        (
            {"filters": [{"attribute": "prise", "min": 1}]},
            "attribute 'prise'; did you mean 'price'",
        ),
        ({"filters": [{"attribute": "__import__('os')", "min": 1}]}, "unknown item attribute"),
        ({"filters": [{"attribute": "price"}]}, "needs any_of, none_of, min or max"),
        ({"filters": [{"attribute": "category", "min": 1}]}, "'category' has the value 'c0'"),
        (
            {"filters": [{"attribute": "price", "min": 5}, {"attribute": "Price", "max": 2}]},
            "'price': min = 5 is above max = 2",
        ),
        (
            {"filters": [{"attribute": "category", "any_of": "c1", "none_of": ["C1"]}]},
            "contradictory conditions on attribute 'category'",
        ),
        (
            {"filters": [{"attribute": "category", "any_of": value} for value in ("c1", "c2")]},
            "contradictory filters on attribute 'category'",
        ),
        ({"caps": [{"attribute": "colour", "max_items": 1}]}, "unknown item attribute 'colour'"),
        ({"boosts": [{"factor": 2}]}, "exactly one of items and where"),
        (
            {"pins": [{"item": n, "position": 1} for n in (1, 2)]},
            r"position 1 has the items \[1, 2\]",
        ),
        ({"pins": [{"item": 1, "position": n} for n in (1, 2)]}, "item 1 has several positions"),
        ({"pins": [{"item": "x", "position": 1}]}, "does not know the item 'x'"),
        ({"pins": [{"item": 1, "position": 1}], "never": ["1"]}, "in both pins and never"),
        (
            {
                "pins": [{"item": n, "position": n} for n in (1, 8)],
                "caps": [{"attribute": "category", "max_items": 1}],
            },
            "2 pinned items have category = 'c1'",
        ),
    ],
)
def test_invalid_rules_raise_an_error_that_names_the_cause(compiler, rules, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        compiler.compile_rules(rules)


def test_toml_file_loads_and_merges(tmp_path):
    (path := tmp_path / "rules.toml").write_text(
        '\ufeffnever = ["POST"]\n[diversity]\nweight = 0.1'
    )
    merged = load_rules(path).merge(load_rules({"never": 7, "diversity": {"weight": 0.5}}))
    assert merged == BusinessRules(never=["POST", 7], diversity={"weight": 0.5})
    path.write_text("never = POST")
    with pytest.raises(cuvee.CuveeError, match=r"rules\.toml.*line 1"):
        load_rules(path)
