"""The DomainNet recipe, pointed at a local server that holds a DomainNet in miniature."""

import hashlib
import io
import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding import recipe_files
from ltc_scale.data.sharding.sources import download
from ltc_scale.errors import UserError

DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]
CLASSES = ["zebra", "The_Eiffel_Tower", "train"]
EXPECTED = {
    f"{domain}/{name}/{split}.jpg": (domain, split, name)
    for domain in DOMAINS
    for split in ("train", "test")
    for name in CLASSES
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path[1:]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.takes_ranges else 0
        server.requests.append((path, start))
        if path == "real.zip" and server.script:
            status, headers, body = server.script.pop(0)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            return
        content = server.files.get(path, 404)
        if isinstance(content, int) or start >= len(content):
            self.send_error(content if isinstance(content, int) else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        self.wfile.write(content[: server.breaks_at.get(path)][start:][: server.bytes_a_reply])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as local:
        local.files, local.breaks_at, local.requests, local.takes_ranges, local.bytes_a_reply = {}, {}, [], True, None
        local.script = []  # The next replies for real.zip: status, headers and body.
        threading.Thread(target=local.serve_forever, args=(0.01,), daemon=True).start()
        yield local
        local.shutdown()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def recipe(server, tmp_path, png):
    described = json.loads(recipe_files()["domainnet"].read_text())
    described["base_url"] = f"http://127.0.0.1:{server.server_port}/"

    def publish(file, content):
        server.files[file["path"]] = content
        file["md5"] = hashlib.md5(content).hexdigest()

    for domain, files in described["domains"].items():
        paths = [path for path in EXPECTED if path.startswith(domain)]
        unlisted = [f"{domain}/zebra/duplicate.jpg", "../escape.jpg"]
        publish(files["archive"], zipped({path: png(path) for path in paths + unlisted}))
        for split, file in files["lists"].items():
            lines = (f"{domain}/{name}/{split}.jpg {label}\n" for label, name in enumerate(CLASSES))
            publish(file, "".join(lines).encode())
    (tmp_path / "recipe.json").write_text(json.dumps(described))
    return tmp_path / "recipe.json"


@pytest.fixture
def at_hand(recipe, server, source):
    for path, content in server.files.items():
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_bytes(content)
    return source


def starts(server, path="real.zip"):
    return [start for asked, start in server.requests if asked == path]


def test_it_shards_straight_from_the_zips_with_labels_from_the_lists(recipe, shard, out, tmp_path, read_back, png):
    assert shard(recipe, workers=2) == EXPECTED
    assert (Manifest.load(out).domains, Manifest.load(out).classes) == (DOMAINS, CLASSES)
    assert all(image == png(path) for samples in read_back(out).values() for path, _, image in samples)
    assert not list(tmp_path.rglob("*.jpg"))


def test_finished_shards_are_not_downloaded_again(recipe, server, shard, out):
    shard(recipe)
    server.requests.clear()
    assert shard(recipe) == EXPECTED
    shutil.rmtree(out / "downloads")
    with pytest.raises(UserError, match="already holds finished shards"):
        shard(recipe)
    assert not server.requests


def test_a_connection_that_keeps_dropping_still_gets_there(recipe, server, shard):
    server.bytes_a_reply = 300
    assert shard(recipe) == EXPECTED
    assert starts(server) == list(range(0, len(server.files["real.zip"]), 300))


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_the_same_command_goes_on_with_a_broken_download(takes_ranges, recipe, server, shard, out):
    server.takes_ranges, server.breaks_at["real.zip"] = takes_ranges, 500
    with pytest.raises(UserError, match=r"real\.zip: the connection closed early"):
        shard(recipe)
    assert not (out / "downloads/real.zip").exists()
    server.breaks_at.clear()
    server.requests.clear()
    assert shard(recipe) == EXPECTED
    assert server.requests == [("real.zip", 500 if takes_ranges else 0), ("sketch.zip", 0)]


@pytest.mark.parametrize("headers", [{}, {"Content-Length": 100}], ids=["no length", "shortened length"])
def test_a_short_reply_that_looks_whole_is_resumed(headers, recipe, server, shard):
    content = server.files["real.zip"]
    span = {"Content-Range": f"bytes 50-199/{len(content)}", "Content-Length": 150}
    server.script = [(200, headers, content[:100]), (206, span, content[50:200]), (408, {}, b"")]
    assert shard(recipe) == EXPECTED
    assert starts(server) == [0, 100, 200, 200]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, {"Content-Type": "text/html"}, b"<html>Log in</html>"), "answers with a web page"),
        ((200, {}, b"Busy. " * 99), "does not continue"),
        ((407, {}, b""), "proxy answers 407, and wants a login"),
        ((408, {}, b""), "answers 408.*goes on from where it stopped"),
    ],
    ids=["web page", "text", "proxy", "timeout"],
)
def test_an_error_page_leaves_the_partial_file_and_is_no_dead_link(reply, message, recipe, server, shard, out):
    server.script = [(200, {}, start := server.files["real.zip"][:100]), *[reply] * 3]
    with pytest.raises(UserError, match=f"^Cannot download.*{message}"):
        shard(recipe)
    assert (out / "downloads/real.zip.partial").read_bytes() == start
    server.script.clear()
    assert shard(recipe) == EXPECTED


def test_a_download_that_stopped_after_its_last_byte_is_verified_and_used(recipe, server, shard, out):
    shard(recipe)
    (out / Manifest.FILE).unlink()
    (out / "downloads/real.zip").rename(out / "downloads/real.zip.partial")
    assert shard(recipe) == EXPECTED
    assert starts(server) == [0, len(server.files["real.zip"])]


def test_a_wrong_file_is_set_aside_and_fetched_afresh(recipe, server, shard, out):
    published, server.files["real.zip"] = server.files["real.zip"], b"<html>Moved</html>"
    with pytest.raises(UserError, match="did not give the published file"):
        shard(recipe)
    assert (out / "downloads/real.zip.rejected").exists()
    server.files["real.zip"] = published
    assert shard(recipe) == EXPECTED


@pytest.mark.parametrize("status", [404, 503])
def test_a_dead_link_says_so_and_the_one_file_at_hand_completes_the_set(status, recipe, server, shard, source):
    (source / "sketch.zip").write_bytes(server.files["sketch.zip"])
    server.files["sketch.zip"] = status
    with pytest.raises(UserError, match=rf"sketch\.zip.*{status}.*--from DIR") as refusal:
        shard(recipe)
    assert "dead" in str(refusal.value)
    assert shard(recipe, at_hand=source) == EXPECTED


def test_zips_and_folders_at_hand_need_no_network(recipe, at_hand, server, shard, put, png, capsys):
    (at_hand / "real.zip").unlink()
    put(*(path for path in EXPECTED if path.startswith("real")))
    (at_hand / "sketch.zip").write_bytes(zipped({f"repacked/{path}": png(path) for path in EXPECTED}))
    assert shard(recipe, at_hand=at_hand) == EXPECTED
    assert not server.requests
    assert "may not compare with others': sketch.zip." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"(?s)lacks real\.zip.*http://127"),
        (b"PK cut", "cut off or is not a zip"),
        (zipped({"other.jpg": b""}), "does not hold the images"),
        (zipped({"real/zebra/train.jpg": b"", "real/zebra/test.jpg": b""}), r"not in real\.zip"),
    ],
    ids=["missing", "cut", "other", "incomplete"],
)
def test_a_bad_zip_at_hand_is_named(content, message, recipe, at_hand, server, shard):
    (at_hand / "real.zip").unlink()
    if content:
        (at_hand / "real.zip").write_bytes(content)
    with pytest.raises(UserError, match=message):
        shard(recipe, at_hand=at_hand)
    assert not server.requests


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"real.zip"', '"real/.."', r"domains\.real\.archive\.path"),
        ('"format_version": 1', '"format_version": 2', "format_version"),
        ('"credit"', '"credits"', "credit"),
        ("}}}}}", "}", "Invalid JSON"),
    ],
)
def test_a_faulty_recipe_is_refused_with_the_place(old, new, message, recipe, shard):
    recipe.write_text(recipe.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        shard(recipe)
