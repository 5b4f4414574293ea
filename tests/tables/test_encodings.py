"""Text in the encodings that Windows saves it in."""

# ruff: noqa: RUF001

import pytest

from cuvee.errors import CuveeError
from cuvee.tables import read, read_ids, read_table
from tests.tables.helpers import get_rows, has_note

TITLES = {
    "Polish": ("cp1250", "Żółta łódź;Mały książę;Pięć dni września;Śnieg na wzgórzu;Gęsi za wodą"),
    "Czech": ("cp1250", "Příliš dlouhá noc;Černý kůň;Večer u řeky;Žlutý dům;Šťastný člověk"),
    "Hungarian": ("cp1250", "Őszi eső;Hosszú út;A tűz őrzője;Szürke felhők;Első szerelem"),
    "Turkish": (
        "cp1254",
        "Kış uykusu;Uzak şehir;Güneşin oğlu;Ağır yük;Sarı sıcak;Çiçek bahçesi;Küçük balık",
    ),
    "Russian": ("cp1251", "Долгая дорога;Зимний вечер;Тихий дом у реки;Последний поезд;Старый сад"),
    "Greek": ("cp1253", "Το νησί;Η μεγάλη νύχτα;Θάλασσα και ήλιος;Μικρή πόλη;Τελευταίο τρένο"),
    "French": ("cp1252", "La fête à Noël;Un été très chaud;Garçon;Où est la mère;Crème brûlée"),
    "German": ("cp1252", "Die Brücke;Große Freiheit;Das schöne Mädchen;Zwölf Äpfel;Grüße aus Köln"),
    "Spanish": ("cp1252", "El niño;Mañana será otro día;¿Quién es él?;Corazón;El último verano"),
    "Danish": ("cp1252", "Blå mænd;Rød grød;Kærlighed på film;Små ulykker;Før frosten"),
    "English": ("cp1252", "Mug £5;8½;Tom’s “best” pan;Brand™;Gift – large;€10 voucher"),
    "Japanese": (
        "cp932",
        "夏の終わり;となりの猫;海の見える町;最後の電車;小さな家;春と秋;夜の川;雪のポスト",
    ),
}


@pytest.mark.parametrize("language", TITLES)
@pytest.mark.parametrize("unicode", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_legacy_code_pages_and_unicode_are_detected(file, language, unicode):
    code_page, titles = TITLES[language][0], TITLES[language][1].split(";")
    text = "item,title\n" + "".join(f"{n},{title}\n" for n, title in enumerate(titles))
    assert read_table(file(text, encoding=unicode or code_page))["title"].to_list() == titles


@pytest.mark.parametrize("item", ["é", "x™", "😀", "Брат", "千", "Đặng", "°±§¶", "GIF89a é"])
def test_short_utf8_text_is_not_misdetected(file, item):
    assert get_rows(read(file(f"user,item,rating\n{item},{item},4\n"))) == [(item, item, 4)]
    assert read_ids(file(item)).to_list() == [item]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_is_detected_after_a_long_ascii_prefix(file, small_blocks, monkeypatch, encoding):
    monkeypatch.setattr("cuvee.tables.text._SAMPLE_BYTES", 1000)
    ratings = read(file("1,x,3\n" * 200 + "José,Amélie,4\n", encoding=encoding))
    assert get_rows(ratings)[-1] == ("José", "Amélie", 4)
    assert has_note(ratings, "(--encoding)") == (encoding == "cp1252")


def test_multibyte_character_at_the_sample_boundary(file, monkeypatch):
    start = "user,item,rating\n1,caf"
    monkeypatch.setattr("cuvee.tables.text._SAMPLE_BYTES", len(start) + 1)
    assert get_rows(read(file(start + "é,4\n"))) == [(1, "café", 4)]


@pytest.mark.parametrize("language", TITLES)
def test_encoding_is_detected_from_few_non_ascii_rows(file, language):
    code_page, titles = TITLES[language][0], TITLES[language][1].split(";")
    items = ["Toy Story"] * 3000 + titles
    text = "user,item,rating\n" + "".join(f"{n},{item},3\n" for n, item in enumerate(items))
    assert read_table(file(text, encoding=code_page))["item"].to_list() == items


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
def test_other_wide_encodings_need_the_option(file, encoding):
    path = file("user,item,rating\n1,x,4\n", encoding=encoding)
    with pytest.raises(CuveeError, match="--encoding"):
        read(path)
    assert get_rows(read(path, encoding=encoding)) == [(1, "x", 4)]


@pytest.mark.parametrize("encoding", ["utf-8", "hex", "no such"])
def test_wrong_or_unknown_encoding_is_rejected(file, encoding):
    with pytest.raises(CuveeError, match="--encoding"):
        read(file("user,item,rating\nŁucja,Łódź,4\n", encoding="cp1250"), encoding=encoding)
