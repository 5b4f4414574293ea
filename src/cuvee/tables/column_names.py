"""The column names of common exports and public data sets, as tables of data."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

_ID = "(id|ids|idx|index|no|nr|num|number|code|key|uuid|guid)"
_ACTION = "(rating|review|event|order|invoice|purchase|transaction)"


def _build_id_patterns(noun: str, synonyms: str, abbreviations: str, *others: str) -> list[str]:
    """Rank ids before names, and `noun` before its synonyms."""
    nouns = f"({noun}|{synonyms})"
    with_id = f"{nouns}{_ID}|id{nouns}|{abbreviations}"
    return [f"{noun}{_ID}", noun, with_id, nouns, f"{nouns}(name|title)", *others]


_EMAIL = "(billing|customer|user|buyer|contact)?email(address|billing)?"

# For each role, patterns of normalized names, from the most to the least specific.
_ROLE_PATTERNS = {
    "user": _build_id_patterns(
        "user",
        "customer|cust|client|visitor|member|reviewer|rater|account|buyer|shopper|person|viewer"
        "|listener|reader|player|subscriber|profile|critic|benutzer|nutzer|kunde|kunden"
        "|utilisateur|usuario|cliente|utente",
        "uid|customeruser(id)?|distinctid",
        f"{_EMAIL}|u",
        "session(id)?",
    ),
    "item": _build_id_patterns(
        "item",
        "movie|film|product|prod|book|song|track|artist|album|article|game|app|video|show|anime"
        "|joke|business|restaurant|recipe|course|content|stock|place|hotel|wine|beer|artikel"
        "|produkt|produit|producto|pelicula",
        "iid|mid|(lineitem|item|product|variant)?sku|asin|parentasin|isbn|isbn1[03]|ean|upc",
        "title|i|lineitemname",
    ),
    "rating": [
        "ratings?",
        "(user|item|movie|book|star|review|overall|your|my)(rating|score)|ratingvalue|stars?",
        "score|overall|rate|grade|vote|preference|bewertung|valoracion|puntuacion",
        "value|label|target|r",
    ],
    "count": [
        "counts?|quantity|qty|plays|playcount|weight|menge|anzahl|quantite|cantidad",
        "(num|n|total)?(plays|listens|clicks|views|purchases|visits)|units|frequency|freq|cnt"
        "|(listen|click|view|purchase|event|visit)(count|cnt)|playcnt"
        "|(lineitem|item|product|net)(quantity|qty)|(quantity|qty)(ordered|purchased)",
    ],
    "time": [
        "timestamp|datetime|timestamp(ms|utc|s)|unix(review)?time(stamp)?",
        f"{_ACTION}(timestamp|datetime)",
        f"{_ACTION}(date|time)|date(rated|ofrating|created)"
        "|(rated|created|reviewed|purchased|ordered|played|watched|viewed)(at|on|date|time|utc)",
        "date|datum|fecha|zeitstempel",
        "time|ts|tstamp|epoch|when|day(number|no|index)?|zeit|t|tdat|updatedat",
    ],
    "event": ["event(type|name|kind)?|action(type)?|behaviou?r(type)?|interaction(type)?"],
    "order": ["position"],
    "session": [
        f"(ga|user)?session{_ID}?|visit{_ID}",
        f"(order|invoice|basket|cart|receipt|transaction|bestell){_ID}|invoice|basket",
        "anonymousid",
    ],
    "status": ["(order|financial)status", "(payment|post)?status"],
    "cancellation": ["(is)?(cancell?ed|refunded|voided)(at|on|date)?|cancel(lation)?date"],
}

# Exports whose names mislead: the columns that identify each one, and its default read options.
EXPORT_LAYOUTS: dict[str, tuple[set[str], dict[str, str]]] = {
    "Shopify": ({"name", "lineitemquantity"}, {"session_col": "name"}),
    "Google Analytics 4": ({"userpseudoid"}, {"user_col": "userpseudoid"}),
    "Goodreads": (
        {"title", "myrating", "dateadded", "exclusiveshelf"},
        {"item_col": "title", "time_col": "dateadded", "not_rated": "0"},
    ),
    "Letterboxd": ({"name", "letterboxduri"}, {"item_col": "name"}),
}

# Names that give a column no role among interactions, but a meaning in other tables.
_OTHER_PATTERNS = {
    "attribute": "id|name|genres?|year|category|tags|age|gender",
    "cutoff": "cutoff(date)?|window(start)?|generated(at|on)?",
    "descriptive": ".*(name|title|email)",
    "email": _EMAIL,
    "id": "id",
    "index": "(column|unnamed|index|line).*",
    "item date": "(date)?(added|created|listed|launch(ed)?|updated|modified|valid|available)"
    "(at|on|from|date)?",
    "list": ".*(genres?|tags?|categories|keywords|actors|cast|authors|labels)",
    "name": "name",
    "non-value": rf".*{_ID}|.*(price|cost|revenue|amount|total|year|age|zip)|invoice|order|row|rank"
    r"|unnamed\d*|column\d+|indexlevel\d+|",
    "possible stock": ".*(stock|inventor|availab|avail$|bestand|qty|quantit|onhand|remaining"
    "|soldout|verf|lieferbar|disponib|menge).*|count|(is)?(active|enabled)",
    "possible time": "(?!release|birth|publi).*(time|date|stamp|at|ts)",
    "price": "(unit|item|lineitem|product|sales?|variant)?(price|preis|prix|precio)",
    "rank": "rank|position",
    "row label": "id|name|index|column1",
    "score": "score|prediction|relevance",
    "sold out": "(is)?(soldout|outofstock|unavailable|discontinued)",
    "stock": "(is|variant|product|item|current|total|units|items)?(in)?"
    "(stock|inventory|(lager)?bestand|availab(le|ility)|onhand|qty|quantity|units)"
    "(qty|quantity|level|count|status|onhand|instock|available|left|remaining)?",
    "title": "(movie|film|item|product|book|primary|track|song|artist)?(title|name)",
    "description": "description",
    "total": "(grand|sub)?totals?|sum|summe|gesamt|totale|totaal|average|mean",
    "year": "year",
}


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """Remove case, accents, punctuation and a unit or type: "Rating (1-5)" becomes "rating"."""
    name = re.sub(r"(?<=.)(\([^(]*\)|\[[^[]*\]|:(token|float)(_seq)?)$", "", name[:200].strip())
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


@lru_cache(maxsize=1024)
def rank_roles(name: str) -> dict[str, int]:
    """Return each role that a column name suggests, with a rank: 0 is the most specific."""
    return {
        role: rank
        for role, patterns in _ROLE_PATTERNS.items()
        for rank, pattern in reversed(list(enumerate(patterns)))
        if re.fullmatch(pattern, normalize_column_name(name))
    }


def get_role(name: str) -> str | None:
    """Return the first role that a column name suggests, if any."""
    return next(iter(rank_roles(name)), None)


def is_named(name: str, meaning: str) -> bool:
    """Whether a column name has a `meaning`, such as "price" or "stock"."""
    return bool(re.fullmatch(_OTHER_PATTERNS[meaning], normalize_column_name(name)))


def find_named(columns: Collection[str], *meanings: str) -> list[str]:
    """Return the `columns` that have one of `meanings`, in the order of `meanings`."""
    return [name for meaning in meanings for name in columns if is_named(name, meaning)]
