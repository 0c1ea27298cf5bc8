import pytest

from ltc_scale.data.target_labels import read_labels
from ltc_scale.errors import UserError

PATHS = ["field/a/1.jpg", "field/b/1.jpg", "field/b/é.jpg", "=x.jpg"]
CLASSES = ["Cat", "A", "a", "007", "NA", "=sum", "big dog"]


@pytest.fixture
def read(tmp_path):
    def run(*lines):
        (tmp_path / "labels.csv").write_text("\n".join(["path,guess,label", *lines]))
        return read_labels(tmp_path / "labels.csv", "field", PATHS, CLASSES)

    return run


@pytest.mark.parametrize(
    ("typed", "row"),
    [
        ("field/b/1.jpg", 1),
        ("photos/field/a/1.jpg", 0),
        (r"C:\photos\field\b\1.jpg", 1),
        ("e\u0301.jpg", 2),
        ("./=x.jpg", 3),
    ],
)
def test_a_path_is_found_as_people_write_it(read, typed, row):
    assert read(f"{typed},A,Cat", "field/a/1.jpg,A,", "unknown.jpg,A,?") == {row: 0}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" cat ", "Cat"),
        ("a", "a"),
        ("A", "A"),
        ("7", "007"),
        ("7.0", "007"),
        ("NA", "NA"),
        ("'=sum", "=sum"),
        ("Big_dog", "big dog"),
    ],
)
def test_a_class_is_found_after_a_trip_through_a_spreadsheet(read, typed, name):
    assert read(f"é.jpg,Cat,{typed}") == {2: CLASSES.index(name)}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["2.jpg,,Cat"], "line 2: the shards have no image '2.jpg'"),
        (["web/b/1.jpg,,Cat"], "no image 'web/b/1.jpg'"),
        (["1.jpg,,Cat"], "could be 'field/a/1.jpg' or 'field/b/1.jpg'"),
        (["é.jpg,,Catt"], "no source has the class 'Catt'. Did you mean 'Cat'"),
        (["é.jpg,,Cat", "field/b/é.jpg,,A"], "line 3: .* is both Cat and A"),
        (["é.jpg,Cat,"], "holds no label"),
    ],
)
def test_a_fault_is_named(read, lines, message):
    with pytest.raises(UserError, match=message):
        read(*lines)
