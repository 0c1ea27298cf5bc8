"""Layouts that people hold, each with what `shard` must make of it.

In a pattern, `{a,b}` stands for each of its words, and `*` for two images. A list is given as its name and a pattern.
"""

import re
import zlib
from collections import Counter
from itertools import count, product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.names import SPLIT_NAMES, parse_name
from ltc_scale.errors import UserError
from ltc_scale.images.finding import list_images

PETS = "{lab,web}/{cat,dog}/*"
PLAIN = "lab train 4, web train 4: cat dog"
HALVED = "lab train 2, lab test 2, web train 2, web test 2: cat dog"
SPLIT = "lab train 4, lab test 4, web train 4, web test 4: cat dog"


def expand(pattern):
    parts = re.split(r"\{(.*?)\}", pattern.replace("*", "{1,2}.png"))
    return ["".join(each) for each in product(*(part.split(",") if n % 2 else [part] for n, part in enumerate(parts)))]


def numbered(pattern):
    return [f"{path} {int('dog' in path)}" for path in expand(pattern)]


def each(name, pattern, lines=numbered):
    """A list for each domain, which `@` stands for."""
    return {name.replace("@", domain): lines(pattern.replace("@", domain)) for domain in ("lab", "web")}


def rows(header, pattern, cells):
    return [header, *(",".join([path, *cells(path.split("/"))]) for path in expand(pattern))]


FIRST, SECOND, BOTH = "@/{cat,dog}/1.png", "@/{cat,dog}/2.png", "@/{cat,dog}/*"
HALVES = each("@_train.txt", FIRST) | each("@_test.txt", SECOND)
METADATA = rows("file_name,label", "{cat,dog}*", lambda parts: [parts[0][:3]])
FLAT, BATCHES = "{lab,web}/{cat,dog}*", "{lab,web}/batch{1,2}/{cat,dog}1.png"
TARGET = "field/{cat,dog}{1,2,3}.png"
WITH_TARGET = f"field train 6, {PLAIN}"


def labels(pattern, header="path,domain,label", more=()):
    def cells(parts):
        return [*parts[: "domain" in header], "dog" if "dog" in "".join(parts) else "cat", *more]

    return rows(header, pattern, cells)


def foxes(pattern):
    return rows("path,domain,label", pattern, lambda parts: [parts[0], "fox"])


# Images, text files, the result, and what the summary must say.
READ = {
    "train and eval": ("{lab,web}/{train,eval}/{cat,dog}/*", {}, SPLIT, "Classes: cat, dog."),
    "four splits": ("{lab,web}/{train,crossval,full,test}/{cat,dog}/*", {}, SPLIT, "given as all its images"),
    "splits with a year": ("{lab,web}/{train2017,val2017}/{cat,dog}/*", {}, SPLIT, ""),
    "splits with a word": ("{lab,web}/{seg_train,Test Set}/{cat,dog}/*", {}, SPLIT, ""),
    "folders beside splits": ("{lab,web}/{train,test,test_old,x,y}/{cat,dog}/*", {}, SPLIT, "test_old, x, y"),
    "splits above domains": ("{train,test}/{lab,web}/{cat,dog}/*", {}, SPLIT, ""),
    "splits in domains' names": ("{lab,web}_{train,test}/{cat,dog}/*", {}, SPLIT, ""),
    "unlabelled beside splits": (
        "lab/{train,test}/{cat,dog}/* lab/unlabeled/* web/{cat,dog,unlabelled}/*",
        {},
        "lab train 6, lab test 4, web train 6: cat dog",
        "lab train has no label for 2",
    ),
    "classes named like splits": (
        "{lab,web}/{bullet train,test tube,full}/*",
        {},
        "lab train 6, web train 6: bullet train full test tube",
        "",
    ),
    "a domain called holdout": ("{train,holdout}/{cat,dog}/*", {}, "holdout train 4, train train 4: cat dog", ""),
    "a level too many": ("{lab,web}/{a,b}/{cat,dog}/1.png", {}, "lab train 4, web train 4: a b", "folders, cat, dog"),
    "two Unicode forms": ("{\xe9,e\u0301}/{cat,dog}/*", {}, "\xe9 train 8: cat dog", "two Unicode forms"),
    "names nearly alike": (
        "lab/{cat,tea_pot}/* web/{cat,teapots}/*",
        {},
        "lab train 4, web train 4: cat tea_pot teapots",
        "tea_pot and teapots",
    ),
    "lists of all": (PETS, HALVES | each("@_all.txt", BOTH), HALVED, "given as all its images"),
    "only lists of all": (PETS, each("@_all.txt", BOTH), PLAIN, ""),
    "a backup": (PETS, HALVES | each("@_backup.txt", BOTH), HALVED, "Not read: lab_backup.txt"),
    "an older train list": (PETS, HALVES | each("@_train (1).txt", BOTH), HALVED, "Not read: lab_train (1).txt"),
    "the same lists twice": (PETS, HALVES | each("txt/@_train.txt", FIRST), HALVED, "Not read: txt/lab_train.txt"),
    "a union": (PETS, HALVES | {"lab_comb.txt": numbered("web/{cat,dog}/*")}, HALVED, "Not read: lab_comb.txt"),
    "a backup of a folder": (PETS, {"backup.txt": numbered("web/{cat,dog}/*")}, PLAIN, "Not read: backup.txt"),
    "a folder of other lists": (PETS, HALVES | each("mini/@_train.txt", "@/cat/*"), HALVED, "Not read: mini/"),
    "a folder of lists for all": (PETS, HALVES | {"old/train.txt": numbered(PETS)}, HALVED, "Not read: old/"),
    "k-fold lists in a folder apart": (
        f"kfold/{PETS}",
        each("x/@_train_kfold.txt", FIRST) | each("x/@_crossval_kfold.txt", SECOND) | each("x/@_test_kfold.txt", BOTH),
        "lab train 2, lab test 4, web train 2, web test 4: cat dog",
        "lab: 2 of its 4 test images are also among its train images",
    ),
    "the split first": (PETS, each("train_@.txt", FIRST) | each("test_@.txt", SECOND), HALVED, ""),
    "a note": (PETS, {"blurry.txt": expand("lab/cat/*")}, PLAIN, "Not read: blurry.txt"),
    "a note on every domain": (PETS, {"hard.txt": numbered("{lab,web}/cat/1.png")}, PLAIN, "Not read: hard.txt"),
    "a note in words": (PETS, {"todo.txt": ["7.png is dark", "8.png too"]}, PLAIN, "Not read: todo.txt"),
    "two notes": (PETS, {"a.txt": ["lab/cat/1.png dark"], "b.txt": ["web/dog/1.png"]}, PLAIN, "Not read: a.txt, b.txt"),
    "a note in a domain": (PETS, {"lab/blurry.txt": expand("cat/*")}, PLAIN, "Not read: lab/blurry.txt"),
    "a few labels in a domain": (PETS, {"lab/labels.txt": ["cat/1.png fox"]}, PLAIN, "Not read: lab/labels.txt"),
    "a list of rejects": (
        PETS,
        each("@.txt", FIRST) | {"rejects.txt": numbered("lab/{cat,dog}/2.png")},
        "lab train 2, web train 2: cat dog",
        "left out, are 4 images",
    ),
    "an inventory": (PETS, {"imagelist.txt": expand("/home/them/Laboratory/x/*")}, PLAIN, ""),
    "splits with no labels": (PETS, each("@_train.txt", FIRST, expand) | each("@_val.txt", SECOND, expand), HALVED, ""),
    "one list of any name": (PETS, {"everything.txt": numbered(PETS)}, PLAIN, ""),
    "one list under a folder": (f"jpeg/{PETS}", {"labels.txt": numbered(f"jpeg/{PETS}")}, PLAIN, ""),
    "lists in an unpacked folder": (f"x/y/{PETS}", each("x/y/@.txt", BOTH), PLAIN, ""),
    "short names": (
        "{laboratory,website}/{cat,dog}/{1,2,3}.png",
        {"lab.txt": numbered("laboratory/{cat,dog}/1.png"), "web.txt": numbered("website/{cat,dog}/1.png")},
        "lab train 2, web train 2: cat dog",
        "",
    ),
    "one pool of images": (
        "pool/{cat,dog}/{1,2,3,4,5}.png",
        {"day.txt": numbered("pool/{cat,dog}/1.png"), "night.txt": numbered("pool/{cat,dog}/2.png")}
        | {"day_old.txt": numbered("pool/{cat,dog}/1.png")},
        "day train 2, night train 2: cat dog",
        "Not read: day_old.txt",
    ),
    "another machine's paths": (PETS, each("@.txt", f"/mnt/them/{BOTH}"), PLAIN, "start with '/mnt/them/'"),
    "another drive's paths": (f"images/{PETS}", each("@.txt", f"D:\\sets\\{BOTH}"), PLAIN, ""),
    "a space for an underscore": (
        "{lab,The Web}/{cat,dog}/*",
        {"lab.txt": numbered("lab/{cat,dog}/*"), "The_Web.txt": numbered("The_Web/{cat,dog}/*")},
        "The Web train 4, lab train 4: cat dog",
        "",
    ),
    "domains named like splits": (
        "{train,validation}/{cat,dog}/*",
        {f"{name}/image_list.txt": numbered("{cat,dog}/*") for name in ("train", "validation")},
        "train train 4, validation train 4: cat dog",
        "though named like a split",
    ),
    "their lists in one folder": (
        "{train,validation}/{cat,dog}/* test/trunk/*",
        {f"image_list/{name}.txt": numbered(name + "/{cat,dog}/*") for name in ("train", "validation")}
        | {"image_list/test.txt": expand("test/trunk/*")},
        "test train 2, train train 4, validation train 4: cat dog",
        "",
    ),
    "lists of splits above domains": (
        f"{{train,test}}/{PETS}",
        {f"{name}.txt": numbered(f"{name}/{PETS}") for name in ("train", "test")},
        SPLIT,
        "",
    ),
    "numbers as the only link": (
        "b/{cat,dog}/* c/{cat,hotdog}/* p/{cat,dog}*",
        {"list/bList.txt": numbered("b/{cat,dog}/*"), "list/cList.txt": numbered("c/{cat,hotdog}/*")}
        | {"list/pList.txt": [*numbered("p/{cat,dog}*"), "p/cat1.png 1"]},
        "b train 4, c train 4, p train 3: cat dog",
        "two labels: p/cat1.png",
    ),
    "a class called NA": (
        "{lab,web}/{EU,NA}/* field/*",
        {"labels.txt": [f"{path} {path[4:6]}" for path in expand("{lab,web}/{EU,NA}/*")], "field.txt": ["1.png NA"]},
        "field train 1, lab train 4, web train 4: EU NA",
        "field   train 1 0",
    ),
    "metadata in each split": (
        "{lab,web}/{train,test}/{cat,dog}*",
        dict.fromkeys(expand("{lab,web}/{train,test}/metadata.csv"), METADATA),
        SPLIT,
        "",
    ),
    "metadata beside class folders": (
        "x/lab/{cat,dog}/* x/web/{cat,dog}*",
        {"x/web/metadata.csv": METADATA},
        PLAIN,
        "",
    ),
    "metadata with splits": (
        PETS,
        {"metadata.csv": rows("image,domain,class,split", PETS, lambda p: [*p[:2], "id_test" if "2" in p[2] else ""])},
        HALVED,
        "",
    ),
    "metadata of captions": (PETS, {"metadata.csv": ["file_name,text", "a.png,hi"]}, PLAIN, "no column headed label"),
    "the only labels": ("{lab,web}/{cat,dog}*", dict.fromkeys(expand("{lab,web}/labels.csv"), METADATA), PLAIN, ""),
    "predictions": (PETS, {"out.csv": rows("path,label", PETS, lambda _: ["fox"])}, PLAIN, "Not read: out.csv"),
    "splits in one word": ("{lab,web}/{TrainSet,testdata}/{cat,dog}/*", {}, SPLIT, ""),
    "splits inside classes": ("{lab,web}/{cat,dog}/{train,test}/*", {}, SPLIT, ""),
    "lone folders": ("lab/imgs/{cat,dog}/* web/raw/2020/{cat,dog}/*", {}, PLAIN, ""),
    "a lone class": ("lab/{cat,dog}/a/* web/cat/{a,b}/*", {}, PLAIN, ""),
    "folders beside images": (
        "lab/{images,masks}/{cat,dog}/* web/images/{cat,dog}/* web/preview/*",
        {},
        PLAIN,
        "masks",
    ),
    "labelled and unlabelled": (
        "{lab,web}/labeled/{cat,dog}/* lab/unlabeled/*",
        {},
        "lab train 6, web train 4: cat dog",
        "",
    ),
    "a folder beside splits above domains": (f"{{train,test}}/{PETS} {TARGET}", {}, f"field train 6, {SPLIT}", ""),
    "labels across folders": (BATCHES, {"labels.csv": labels(BATCHES)}, PLAIN, ""),
    "tables of splits": (
        PETS,
        {"train.csv": labels("{lab,web}/{cat,dog}/1.png"), "test.csv": labels("{lab,web}/{cat,dog}/2.png")},
        HALVED,
        "",
    ),
    "one domain's table": ("lab/{cat,dog}/* web/{cat,dog}*", {"web/labels.csv": METADATA}, PLAIN, "Read: web/labels"),
    "an old table of the folders": (PETS, {"labels.csv": foxes(PETS)}, PLAIN, "Not read: labels.csv"),
    "some of the target's labels": (f"{PETS} {TARGET}", {"field/labels.csv": METADATA}, WITH_TARGET, "field train 6 0"),
    "those beside a table": (
        f"{FLAT} {TARGET}",
        {"labels.csv": labels(FLAT), "mine.csv": labels("field/{cat,dog}1.png", "path,label")}
        | {"field/labels.csv": labels("{cat,dog}2.png", "path,label")},
        WITH_TARGET,
        "field train 6 0",
    ),
    "a model's answers": (
        f"{FLAT} {TARGET}",
        {"labels.csv": labels(FLAT), "field.csv": labels(TARGET, "path,label,confidence", ["0.5"])}
        | {"asked.csv": rows("path;guess;label", TARGET, lambda _: [])},
        WITH_TARGET,
        "field train 6 0",
    ),
    "a copy of a table": (FLAT, {"labels.csv": labels(FLAT), "labels - Copy.csv": foxes(FLAT)}, PLAIN, "Read: labels."),
    "a note named for a split": (PETS, {"lab_train_errors.txt": numbered("lab/{cat,dog}/1.png")}, PLAIN, "Not read"),
    "corrections": (PETS, {"labels.txt": ["lab/cat/1.png dog", "web/dog/1.png cat"]}, PLAIN, "Not read"),
    "a bare note named for a domain": (PETS, {"lab.txt": expand("lab/cat/*")}, PLAIN, "Not read"),
    "a little metadata": (PETS, {"lab/metadata.csv": ["file,label", "cat/1.png,dog"]}, PLAIN, "Not read"),
    "some of each class": (PETS, {"lab.txt": numbered("lab/{cat,dog}/1.png")}, "lab train 2, web train 4: cat dog", ""),
    "some classes": (f"{PETS} lab/{{ant,fox,owl}}/*", {"lab.txt": numbered("lab/{cat,dog}/*")}, PLAIN, ""),
    "a split on each line": (
        PETS,
        each("@.txt", BOTH, lambda at: [f"{line} {'train' if '1.' in line else 'test'}" for line in numbered(at)]),
        HALVED,
        "",
    ),
    "classes that end like splits": (
        "{lab,web}/{toy train,eye test}/*",
        each("@.txt", "@/{toy train,eye test}/*", lambda at: [f"{path} {path.split('/')[1]}" for path in expand(at)]),
        "lab train 4, web train 4: eye test toy train",
        "",
    ),
    "lists beside the splits' folders": (
        "lab/lab_{train,test}/{cat,dog}* web/web_{train,test}/{cat,dog}*",
        {
            f"{domain}/{domain}_{split}_labels.txt": [f"{path} {path[:3]}" for path in expand("{cat,dog}*")]
            for domain, split in product(["lab", "web"], ["train", "test"])
        },
        SPLIT,
        "",
    ),
    "rows that leave out the split's folder": (
        "{lab,web}/{train,test}/{cat,dog}*",
        {
            "metadata.csv": [
                "file;domain;split;label",
                *(f"{row};{row[:3]}" for row in expand("{cat,dog}*;{lab,web};{train,test}")),
            ]
        },
        SPLIT,
        "",
    ),
    "a split by another heading": (
        PETS,
        {"metadata.csv": rows("path,label,phase,set", PETS, lambda p: [p[1], "day", "test" * ("2" in p[2])])},
        HALVED,
        "",
    ),
}

REFUSED = {
    "train beside an unknown folder": ("{lab,web}/{train,query}/{cat,dog}/*", {}, "may be a split or a class"),
    "another domain's lines": (PETS, each("@_train.txt", "lab/{cat,dog}/*"), "'lab' and 'web' have 4 files in common"),
    "two names for one set": (
        "pool/{cat,dog}/*",
        dict.fromkeys(["day.txt", "sunny.txt"], numbered("pool/{cat,dog}/*")),
        "'day' and 'sunny' have 4 files in common",
    ),
    "rival folds": (PETS, each("@_train_1.txt", FIRST) | each("@_train_2.txt", SECOND), "rivals for one domain"),
    "many files with two labels": (
        PETS,
        each("@.txt", BOTH, lambda pattern: [*numbered(pattern), *(f"{path} fox" for path in expand(pattern)[:3])]),
        r"3 of the 4 labelled files of 'lab'.*lab\.txt, line 1.*lab\.txt, line 5",
    ),
    "one number for unlike classes": (
        "lab/{cat,dog}/* web/{cat,hotdog}/*",
        {"lab.txt": numbered("lab/{cat,dog}/*"), "web.txt": numbered("web/{cat,hotdog}/*")},
        "The lists disagree",
    ),
    "a domain that is gone": ("lab/{cat,dog}/*", each("@_train.txt", f"/mnt/{BOTH}"), "holds web/cat/1.png as --from"),
    "paths without their suffix": (PETS, each("@.txt", "@/{cat,dog}/1"), "add the suffix"),
    "folds": ("{lab,web}/fold{1,2}/{cat,dog}/*", {}, "may be fold1, fold2, or the folders in each, cat, dog"),
    "an unknown table across folders": (BATCHES, {"sheet.csv": labels(BATCHES)}, "name it labels.csv"),
    "rival tables": (FLAT, {"a.csv": labels(FLAT), "b.csv": foxes(FLAT)}, r"a\.csv and .*b\.csv label the same"),
    "unlike classes beside a bare domain": (
        "lab/{cat,dog}/* web/{fox,hotdog}/* field/{cat,dog}*",
        {
            f"{at.partition('/')[0]}.txt": numbered(at)
            for at in ("lab/{cat,dog}/*", "web/{fox,hotdog}/*", "field/{cat,dog}*")
        },
        "The lists disagree",
    ),
    "tables that number folders differently": (
        PETS,
        {
            f"{at}/metadata.csv": ["file,label", f"cat/1.png,{n}", f"dog/1.png,{1 - n}"]
            for n, at in enumerate(["lab", "web"])
        },
        "The tables disagree",
    ),
    "splits among other values": (
        PETS,
        {"metadata.csv": rows("path,label,subset", PETS, lambda p: [p[1], "query" if "2" in p[2] else "train"])},
        "line 3, has 'query' in the column subset",
    ),
}


@pytest.fixture
def lay_out(put, source):
    def write(images, texts):
        put(*(path for pattern in re.split(r"(?<=[*g]) ", images) for path in expand(pattern)))
        for name, lines in texts.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_text("".join(f"{line}\n" for line in lines))

    return write


@pytest.mark.parametrize("name", READ)
def test_a_layout_gives_its_domains_splits_and_classes(name, lay_out, shard, out, read_back, capsys):
    images, texts, result, note = READ[name]
    lay_out(images, texts)
    shard()
    found = read_back(out)
    counts = ", ".join(f"{domain} {split} {len(samples)}" for (domain, split), samples in found.items())
    assert f"{counts}: {' '.join(Manifest.load(out).classes)}" == result
    assert all(label in path for samples in found.values() for path, label, _ in samples if label)
    assert " ".join(note.split()) in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", REFUSED)
def test_an_ambiguous_or_leaking_layout_is_refused_with_its_cause(name, lay_out, shard, out):
    images, texts, message = REFUSED[name]
    lay_out(images, texts)
    with pytest.raises(UserError, match=message):
        shard()
    assert not out.exists()


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [("latest", "web", "'latest' and 'web' have 8 files in common"), ("lab/kitten", "cat", "have two labels")],
)
def test_a_link_that_repeats_a_domain_or_a_class_is_refused(link, target, message, lay_out, shard, source):
    lay_out("{lab,web}/{cat,dog}/{a,b}*", {})
    (source / link).symlink_to(target)
    with pytest.raises(UserError, match=message):
        shard()


@pytest.mark.parametrize("remedy", ["table", "unlabelled"])
def test_the_remedies_for_folds_work(remedy, lay_out, shard):
    folds = "web/fold{1,2}/{cat,dog}/*"
    lay_out(f"lab/{{cat,dog}}/* {folds}", {"metadata.csv": labels(folds)} if remedy == "table" else {})
    found = shard(unlabelled=["web"] * (remedy == "unlabelled"))
    assert found["web/fold2/dog/1.png"] == ("web", "train", "dog" if remedy == "table" else None)


def test_copies_in_another_domain_are_counted(lay_out, shard, source, capsys):
    lay_out(PETS, {})
    (source / "web/cat/copy.png").write_bytes((source / "lab/cat/1.png").read_bytes())
    shard()
    assert "another domain has too: 1 of 4 in lab, 1 of 5 in web." in capsys.readouterr().out


def test_another_machines_lists_find_their_images_with_from(lay_out, shard, source):
    lay_out(f"photos/{PETS}", each("elsewhere/@.txt", f"/mnt/them/{BOTH}"))
    found = shard(source / "elsewhere", at_hand=source / "photos")
    assert Counter(found.values()) == {(d, "train", name): 2 for d in ("lab", "web") for name in ("cat", "dog")}


def test_shards_inside_the_source_are_no_part_of_it(lay_out, source):
    lay_out(PETS, {})
    first = build_shards(source, source / "shards", workers=1)
    assert build_shards(source, source / "shards", workers=1) == first
    with pytest.raises(UserError, match="holds shards already"):
        build_shards(source / "shards", source / "again")


def test_a_name_typed_with_joined_accents_finds_its_folder(lay_out, shard, source):
    lay_out("e\u0301t/{lab,cafe\u0301}/cat/1.png", {})
    assert shard(source / "\xe9t", unlabelled=["caf\xe9"])["caf\xe9/cat/1.png"] == ("caf\xe9", "train", None)
    assert [Path(file).name for file in list_images([source / "\xe9t" / "caf\xe9"])] == ["1.png"]


@settings(max_examples=100)
@given(
    st.from_regex(r"[xyz]+([_ -][xyz]+)?", fullmatch=True),
    st.sampled_from("_- ."),
    st.sampled_from([word for word, split in SPLIT_NAMES.items() if split in ("train", "val", "test")]),
    st.sampled_from(["", "kfold", "2", "(copy)"]),
)
def test_a_name_comes_apart_into_its_domain_split_and_variant(domain, separator, word, variant):
    name = separator.join(filter(None, [domain, word.title(), variant]))
    assert parse_name(name) == (domain, SPLIT_NAMES[word], variant)


def test_unlike_images_of_one_size_and_checksum_are_no_copies(source, shard, png, capsys):
    seen = {}
    for image in map(png, count()):
        if (other := seen.setdefault((len(image), zlib.crc32(image)), image)) != image:
            break
    for domain, content in [("lab", image), ("web", other)]:
        (source / domain / "cat").mkdir(parents=True)
        (source / domain / "cat/1.png").write_bytes(content)
    shard()
    assert "another domain" not in capsys.readouterr().out
