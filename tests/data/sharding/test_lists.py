import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding.sources.lists import read_list
from ltc_scale.errors import UserError


@pytest.fixture
def put_lists(put, source):
    """Writes lists, given as {name: {path: label}}, and their images."""

    def write(lists):
        for name, labels in lists.items():
            put(*labels)
            (source / name).parent.mkdir(exist_ok=True)
            (source / name).write_text("".join(f"{path} {label}\n" for path, label in labels.items()))

    return write


def zebra_then_ant(domain):
    return {f"{domain}/zebra/1.png": 0, f"{domain}/ant/2.png": 1}


def test_lists_give_the_splits_the_order_of_classes_and_which_files_count(put_lists, put, shard, source, out):
    put_lists(
        {"a_train.txt": zebra_then_ant("a"), "a_test.txt": {"a/ant/3.png": 1}, "txt/b_train.txt": zebra_then_ant("b")}
    )
    put("a/ant/unlisted.png", "folders/Ant/4.png", "bare/5.png")
    (source / "README.txt").write_text("Photos from the zoo.\nSee a/ant/2.png\nAsk before sharing.\n")
    assert shard() == {
        "a/zebra/1.png": ("a", "train", "zebra"),
        "a/ant/2.png": ("a", "train", "ant"),
        "a/ant/3.png": ("a", "test", "ant"),
        "b/zebra/1.png": ("b", "train", "zebra"),
        "b/ant/2.png": ("b", "train", "ant"),
        "folders/Ant/4.png": ("folders", "train", "ant"),
        "bare/5.png": ("bare", "train", None),
    }
    assert Manifest.load(out).classes == ["zebra", "ant"]


@pytest.mark.parametrize("name", ["a.txt", "A_list.TXT", "a-train.txt", "a/train.txt", "train.txt", "labels.txt"])
def test_a_list_may_go_by_several_names(name, put_lists, shard):
    put_lists({name: {"a/1.png": "tea cup", "a/2.png": "dog"}})
    assert shard() == {"a/1.png": ("a", "train", "tea cup"), "a/2.png": ("a", "train", "dog")}


def test_numbers_are_the_names_where_folders_are_not_classes(put_lists, shard, out):
    put_lists({f"{domain}.txt": {f"{domain}/1.png": 10, f"{domain}/2.png": "02"} for domain in "ab"})
    assert shard()["b/1.png"] == ("b", "train", "10")
    assert Manifest.load(out).classes == ["2", "10"]


def test_the_label_wins_over_the_folder(put_lists, shard):
    put_lists({"a.txt": zebra_then_ant("a"), "b.txt": {"b/ant/1.png": 0, "b/ant/2.png": 1, "b/ant/3.png": -1}})
    found = shard()
    assert [found[f"b/ant/{number}.png"][2] for number in (1, 2, 3)] == ["zebra", "ant", None]


def test_lists_that_number_classes_differently_are_refused(put_lists, shard):
    put_lists({"a.txt": zebra_then_ant("a"), "b.txt": {"b/ant/1.png": 0, "b/zebra/2.png": 1}})
    with pytest.raises(UserError, match=r"The lists disagree.*a\.txt.*b\.txt"):
        shard()


def test_paths_may_start_in_the_domain_or_in_another_folder(put, shard, source, tmp_path):
    put("a/cat/1.png")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/a.txt").write_text("cat/1.png cat")
    with pytest.raises(UserError, match=r"cannot be found.*--from"):
        shard(tmp_path / "lists")
    assert shard(tmp_path / "lists", at_hand=source) == {"cat/1.png": ("a", "train", "cat")}


def test_an_entry_that_leads_outside_is_read_and_nothing_is_written_there(put_lists, shard, source, tmp_path):
    put_lists({"a.txt": {"../1.png": 0, f"{tmp_path}/2.png": 1}})
    before = set(tmp_path.rglob("*"))
    assert len(shard()) == 2
    assert {path.relative_to(tmp_path).parts[0] for path in set(tmp_path.rglob("*")) - before} == {"out"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffa/café v1.2.jpg 3\r\n\r\n",
        "# made on Monday\npath label\n  ./a/café v1.2.jpg\t3  ",
        '"a\\café v1.2.jpg",3',
        "a/café v1.2.jpg 3.0",
    ],
)
def test_a_list_reads_as_people_type_it(text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_list(tmp_path / "a.txt")[:2] == (["a/café v1.2.jpg"], ["3"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "lists no images"),
        (b"1.png 0\n2.png 0 1\n", "line 2, has '0 1' after the path"),
        ("1.png 0".encode("utf-16"), "not UTF-8"),
        (b"x" * 9000, "line 1, is over 8,192 characters"),
        (b"1.png " + b"7" * 300, "line 1, has a label of over 255"),
    ],
    ids=["empty", "two labels", "utf-16", "long line", "long label"],
)
def test_a_bad_list_is_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_list(tmp_path / "a.txt")


words = st.lists(st.text("abé_(猫", min_size=1, max_size=4), min_size=1, max_size=3).map(" ".join)
lines = st.tuples(st.builds("{}/{}.{}".format, words, words, st.sampled_from(["jpg", "v2.PNG", "jpg x.webp"])), words)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(lines, min_size=1, max_size=4), st.sampled_from([" ", "\t", "   ", ", "]))
def test_paths_and_labels_with_spaces_come_back_as_written(tmp_path_factory, written, separator):
    file = tmp_path_factory.getbasetemp() / "written.txt"
    file.write_text("\n".join(map(separator.join, written)), encoding="utf-8")
    assert list(zip(*read_list(file)[:2], strict=True)) == written
