"""WebDataset tars, Parquet and JSON lines."""

import io
import json
import tarfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.sources.tables import Table, read_table
from ltc_scale.errors import UserError


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def write_parquet(path, rows, **names):
    path.parent.mkdir(parents=True, exist_ok=True)
    features = {column: {"names": declared, "_type": "ClassLabel"} for column, declared in names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), path, row_group_size=2)
    return path


@pytest.fixture
def stored(shard, source, out, read_back):
    """Shards the source, and gives each image's (domain, split, class) by its bytes."""

    def run(given=source, **options):
        shard(given, **options)
        return {image: (*key, name) for key, samples in read_back(out).items() for _, name, image in samples}

    return run


@pytest.mark.parametrize(
    "name",
    [
        "{domain}/{split}/{number:05}.tar",
        "x/{domain}/{split}-{number:06}.tar.gz",
        "{split}/{domain}/shard_{number:04}.tar",
        "{domain}_{split}/{number}.tar",
        "data/{domain}-{split}-{number}.tar",
    ],
)
def test_tars_take_their_domain_and_split_from_where_they_lie(name, source, png, stored):
    expected = {}
    for domain, split, number in [
        ("lab", "train", 0),
        ("lab", "train", 1),
        ("lab", "test", 0),
        ("web", "train", 0),
        ("web", "test", 0),
    ]:
        images = {f"./{key}.png": png((domain, split, number, key)) for key in "ab"}
        others = {"./b.cls": b"1\n", "./a.cls": b"0", "./a.txt": b"a caption", "./a.mask.png": b"", "./._a.png": b""}
        write_tar(source / name.format(domain=domain, split=split, number=number), images | others)
        expected |= {image: (domain, split, str(label)) for label, image in enumerate(images.values())}
    assert stored(workers=2) == expected


def test_a_tar_that_the_library_wrote_gives_domains_and_labels_from_its_json(source, png, stored):
    from webdataset import TarWriter

    with TarWriter(str(source / "all.tar")) as writer:
        for key, (domain, label) in enumerate([("lab", "cat"), ("web", "cat"), ("field", None)]):
            writer.write({"__key__": f"s/{key}", "png": png(key), "json": {"domain": domain, "label": label, "w": 6}})
    expected = [("lab", "train", "cat"), ("web", "train", "cat"), ("field", "train", None)]
    assert stored(source / "all.tar") == {png(key): place for key, place in enumerate(expected)}


def test_a_target_in_tars_joins_class_folders_and_other_archives_are_passed_over(source, put, png, stored, capsys):
    put("lab/cat/1.png")
    write_tar(source / "field/0.tar", {"1.png": png(1)})
    for name in ("lab.tar", "old/lab.tar"):
        write_tar(source / name, {"lab/cat/1.png": png(2), "lab/dog/1.png": png(3)})
    assert stored() == {png("lab/cat/1.png"): ("lab", "train", "cat"), png(1): ("field", "train", None)}
    assert "Not read: lab.tar, old/lab.tar" in capsys.readouterr().out


@pytest.mark.parametrize("names", [("site-1", "site-2"), ("cam_2019", "cam_2020")])
def test_numbers_that_may_tell_domains_apart_are_refused_until_folders_do(names, source, png, stored):
    tars = [write_tar(source / f"{name}.tar", {"a.png": png(name), "a.cls": b"0"}) for name in names]
    with pytest.raises(UserError, match="or a domain each"):
        stored()
    for tar in tars:
        (source / tar.stem).mkdir()
        tar.rename(source / tar.stem / tar.name)
    assert stored() == {png(name): (name, "train", "0") for name in names}


@pytest.mark.parametrize("names", [("lab-0", "lab-1"), ("lab_0003", "lab_0004"), ("lab-1-of-2", "lab-2-of-2")])
def test_numbers_that_count_files_are_no_part_of_the_domain(names, source, png, stored):
    for name in names:
        write_tar(source / f"{name}.tar", {"a.png": png(name), "a.cls": b"0"})
    assert stored() == {png(name): ("lab", "train", "0") for name in names}


def test_a_read_mes_pictures_neither_hide_parquet_nor_join_it(source, put, png, stored):
    put("assets/figs/teaser.png")
    write_parquet(source / "data.parquet", [{"image": png(1), "domain": "lab", "label": "cat", "subset": "train"}])
    assert stored() == {png(1): ("lab", "train", "cat")}


@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz"])
def test_a_tar_that_is_cut_anywhere_is_refused_and_never_read_in_part(name, source, png, stored):
    tar = write_tar(source / "lab" / name, {"a.png": png(1), "a.cls": b"0", "b.png": png(2), "b.cls": b"1"})
    content = tar.read_bytes()
    for length in (0, 100, 600, 2048, 2100, 4096) if name == "0.tar" else (10, len(content) // 2, len(content) - 4):
        tar.write_bytes(content[:length])
        with pytest.raises(UserError, match="is cut off"):
            stored()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a/cat/1.png": b"", "a/dog/1.png": b""}, "Unpack it"),
        ({"a.png": b"", "a.cls": b"0"}, "no column headed domain"),
        ({"a.1.png": b"", "a.2.png": b""}, "several images"),
        ({"a.png": b"", "a.json": b'{"label": '}, r"a\.json is not a whole JSON object"),
        ({"a.cls": b"0", "a.domain": b"lab"}, "it holds no image"),
    ],
)
def test_a_faulty_tar_is_refused_with_the_cause(members, message, source, stored):
    with pytest.raises(UserError, match=message):
        stored(write_tar(source / "all.tar", members))


def test_parquet_gives_images_and_the_names_in_its_metadata(source, out, png, stored):
    classes, domains, expected = ["zebra", "NA", "1.0"], ["lab", "web"], {}
    for split in ("train", "test"):
        rows = [
            {"image": {"bytes": png((split, n)), "path": "1.png"}, "image_path": "gone.png", "label": n % 4 - 1}
            | {"domain": n // 4}
            for n in range(8)
        ]
        write_parquet(source / f"data/{split}-00000-of-00001.parquet", rows, label=classes, domain=domains)
        expected |= {png((split, n)): (domains[n // 4], split, [None, *classes][n % 4]) for n in range(8)}
    (source / "README.md").write_text("A data set.")
    assert stored(workers=2) == expected
    assert Manifest.load(out).classes == classes
    files = {path.name: path.stat().st_mtime_ns for path in out.glob("[!.j]*")}
    assert stored() == expected and files == {path.name: path.stat().st_mtime_ns for path in out.glob("[!.j]*")}


@pytest.mark.parametrize("name", ["{}/part-0.parquet", "domain={}/3f9a.parquet", "{}_train.parquet"])
def test_parquet_files_that_number_their_classes_differently_are_matched_by_name(name, source, png, stored):
    for domain, classes in [("lab", ["cat", "dog"]), ("web", ["dog", "cat"])]:
        write_parquet(source / name.format(domain), [{"jpg": png(domain), "label": 0}], label=classes)
        write_parquet(
            source / name.format(domain).replace(".", "-1."), [{"jpg": png(classes), "label": 1}], label=classes
        )
    found = stored()
    assert (found[png("lab")], found[png("web")]) == (("lab", "train", "cat"), ("web", "train", "dog"))


@pytest.mark.parametrize(
    "cell", [lambda path: path, lambda path: {"bytes": None, "path": path}], ids=["text", "object"]
)
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_column_of_paths_leads_to_files(suffix, cell, source, put, shard):
    put("x/1.png", "x/2.png", "x/3.png")
    places = [("lab", "train", "7"), ("lab", "test", "8"), ("field", "train", None)]
    rows = [
        {"image": cell(f"x/{number}.png"), "Domain": domain, "split": split, "label": label and float(label)}
        for number, (domain, split, label) in enumerate(places, 1)
    ]
    if suffix == "parquet":
        write_parquet(source / "set.parquet", rows)
    else:
        (source / "set.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    assert shard(source / f"set.{suffix}") == {f"x/{number}.png": place for number, place in enumerate(places, 1)}


def test_json_lines_in_each_domains_folder_need_no_domain(source, put, shard):
    for domain in ("lab", "web"):
        put(f"{domain}/1.png", f"{domain}/2.png")
        (source / domain / "metadata.jsonl").write_text(
            '{"file_name": "1.png", "label": "cat"}\n{"file_name": "2.png"}'
        )
    assert Counter(name for _, _, name in shard().values()) == {"cat": 2, None: 2}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": b"x", "site": "a", "y": 0}, "no column headed domain or label. It has image, site, y"),
        ({"image": b"x", "domain": "a", "label": 2}, "row 1, has the number 2, and its metadata names only 1"),
        ({"image": b"x", "domain": "a", "label": [0, 1]}, r"row 1, has \[0, 1\] as its label"),
        ({"image": b"x", "domain": None, "label": 0}, "row 1, has no domain"),
    ],
)
def test_faulty_parquet_is_refused_with_the_cause(row, message, source, stored):
    with pytest.raises(UserError, match=message):
        stored(file := write_parquet(source / "set.parquet", [row], label=["cat"]))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="cut off or is not Parquet"):
        stored(file)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"path": "1.png", "domain": "a", "la', "line 2, is not a whole JSON object"),
        ("[" * 10**5, "line 2, is not a whole JSON object"),
        (" " * 2**21, "line 2, is over 1,048,576 characters"),
        ('{"path": "1.png", "label": "cat"}', "line 2, has no domain"),
        ('{"path": "\\u0000", "domain": "a"}', "line 2, has .* as its path"),
    ],
    ids=["cut", "deep", "long", "no domain", "no text"],
)
def test_a_faulty_json_line_is_named(line, message, source, put, stored):
    put("1.png")
    (source / "set.jsonl").write_text('{"path": "1.png", "domain": "a", "label": "cat"}\n' + line)
    with pytest.raises(UserError, match=message):
        stored(source / "set.jsonl")


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3) | st.just("1.png"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("path"), inner),
    max_leaves=3,
)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.fixed_dictionaries(dict.fromkeys(["path", "domain", "label"], values), optional={"split": values}))
def test_any_json_gives_an_image_or_a_message_about_the_file(source, put, record):
    put("1.png")
    (file := source / "set.jsonl").write_text(json.dumps(record))
    try:
        assert read_table(Table(file, file.name, [source]), Catalogue(), scratch=None)[0].domain
    except UserError as error:
        assert str(file) in str(error)
