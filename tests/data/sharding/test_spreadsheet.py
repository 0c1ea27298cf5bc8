import csv

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.sources.tables import Table, read_table
from ltc_scale.data.sharding.sources.tables.spreadsheet import csv_rows
from ltc_scale.errors import UserError

HEADER = "path,domain,label\n"
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def sheet(source, put):
    put("x/1.png", "x/2.png", "x/3.png")
    return source / "sheet.csv"


def entries(sheet):
    listings = read_table(Table(sheet, sheet.name, [sheet.parent]), Catalogue(), scratch=None)
    return [
        (file.path, each.domain, name) for each in listings for file, name in zip(each.files, each.labels, strict=True)
    ]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "x/1.png,lab,7\nx/2.png,lab,cat\nx/3.png,field,",
        "\ufeffsep=;\r\nPath;Domain;Label\r\nx\\1.png;lab;7,0\r\n;;\r\nx\\2.png;lab;cat\r\nx\\3.png;field;#N/A\r\n",
        "My photos\n\n\tClass\tFile name\tDomain\n0\t7.0\tx/1.png\tlab\n1\tcat\tx/2.png\tLAB\n2\tNaN\tx/3.png\tfield",
        HEADER + ' x/1.png , "lab", 7.00E+00,,\n' + HEADER + "# checked\n./x/2.png,lab ,cat\nx/3.png,field,−1",
    ],
    ids=["clean", "European Excel", "title and other columns", "typed and joined"],
)
def test_a_sheet_reads_as_spreadsheets_save_it(text, sheet):
    sheet.write_bytes(text.encode())
    assert entries(sheet) == [("x/1.png", "lab", "7"), ("x/2.png", "lab", "cat"), ("x/3.png", "field", None)]


def test_a_sheet_gives_splits_and_finds_names_stored_with_loose_accents(sheet, put, shard):
    put("e\u0301.png")
    sheet.write_text("path,domain,label,split\n\xe9.png,a,cat,\nx/1.png,a,cat,Test\n", encoding="utf-8")
    assert shard(sheet) == {"\xe9.png": ("a", "train", "cat"), "x/1.png": ("a", "test", "cat")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nx/1.png,cat", "no column headed domain"),
        ("file,image,domain,label\n", "both 'file' and 'image'"),
        (HEADER, "no rows"),
        (HEADER + "x/1.png,a,cat\nx/2.png,,cat", "line 3, has no domain"),
        (HEADER + "x/1.png,a,cat, black", "line 2, has more cells"),
        (HEADER + 'x/1.png,a,"cat\nx/2.png,a,dog', "line 2, has a line break"),
        (HEADER + "x/1.png,a,#REF!", "line 2, has the formula error"),
        (HEADER + "x/1.png,a,café", "CSV UTF-8"),
        (HEADER + "C:\\photos\\1.png,a,cat", "cannot be found"),
        ("path,domain,label,split\nx/1.png,a,cat,fold1", "line 2, has the split 'fold1'"),
    ],
)
def test_an_ambiguous_sheet_is_refused_with_the_cause(text, message, sheet):
    sheet.write_bytes(text.encode("cp1252"))
    with pytest.raises(UserError, match=message):
        entries(sheet)


@seeded
@given(st.text("ab,;\"' \t|猫", max_size=8).map("x{}y".format), st.sampled_from(",;\t|"), st.booleans())
def test_any_label_survives_any_dialect(sheet, label, delimiter, quote_all):
    with sheet.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
        writer.writerows([["label", "path", "domain"], [label, "x/1.png", "a"]])
    assert entries(sheet) == [("x/1.png", "a", label)]


@seeded
@given(st.lists(st.sampled_from(["x/1.png", "a", ",", ",a,", '"', "\n", "\r", "\0", "#", " "])).map("".join))
def test_any_text_gives_images_or_a_message_about_the_file(sheet, body):
    sheet.write_text(HEADER + body)
    try:
        assert entries(sheet)
    except UserError as error:
        assert str(sheet) in str(error)


def test_a_file_of_paths_and_labels_alone_is_read_when_no_more_is_required(sheet):
    sheet.write_text("Path;guess;Label\n\nx/1.png;dog;cat\n")
    assert list(csv_rows(sheet, required=("path", "label"))) == [(3, {"path": "x/1.png", "label": "cat"})]
