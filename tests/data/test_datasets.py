"""Downloading data sets, from a local HTTP server with synthetic files."""

import gzip
import hashlib
import inspect
import io
import json
import os
import pickle
import re
import subprocess
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import typer
from typer.testing import CliRunner

import jaxrec
from jaxrec.cli.commands.download import download as command
from jaxrec.cli.options import expand_groups
from jaxrec.data.datasets import (
    DATASETS,
    conversions,
    download,
    fetch,
    get_data_directory,
    resolve_dataset_path,
    unpack,
)
from jaxrec.errors import InputError

CATALOGUE = dict(DATASETS)
RATINGS, TRUST, README = b"1 1 2\n1 2 4\n2 1 3\n", b"1 2 1\n", b"Synthetic.\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        body = self.server.files.get(self.path)
        if self.server.fault == "timeout":
            return self.server.finished.wait(5)
        if body is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body) + (self.server.fault == "truncated")))
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requested_paths, self.fault, self.finished = {}, [], None, threading.Event()

    def serve_dataset(self, name, *bodies):
        """Adds the entry `name` to the catalogue, with this server's URLs and the checksums of `bodies`."""
        sources = []
        for source, body in zip(CATALOGUE[name].sources, bodies, strict=True):
            path, algorithm = f"/{name}/{source.name}", source.checksum.partition(":")[0]
            self.files[path] = body
            checksum = f"{algorithm}:{hashlib.new(algorithm, body).hexdigest()}"
            sources.append(
                replace(source, url=f"http://127.0.0.1:{self.server_port}{path}", checksum=checksum)
            )
        DATASETS[name] = replace(CATALOGUE[name], sources=tuple(sources))


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture(autouse=True)
def server(monkeypatch, data_directory):
    """Restricts the catalogue to this server's files, so that no test can reach a real URL."""
    monkeypatch.setenv("JAXREC_DATA", str(data_directory))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    DATASETS.clear()
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.serve_dataset("filmtrust", RATINGS, TRUST, README)
        yield server
        server.finished.set()
        server.shutdown()
    DATASETS.clear()
    DATASETS.update(CATALOGUE)


def read_gzip(path):
    return gzip.decompress(path.read_bytes())


def create_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, body in members.items():
            archive.writestr(name, body)
    return buffer.getvalue()


def create_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, body in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(body)
            archive.addfile(entry, io.BytesIO(body))
    return buffer.getvalue()


def run_download(*arguments):
    app = typer.Typer()
    app.command()(expand_groups(command))
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_dataset_is_downloaded_once(server, data_directory, capsys):
    main_path = download("filmtrust")
    assert main_path == data_directory / "filmtrust/ratings.txt.gz"
    assert {path.name: read_gzip(path) for path in main_path.parent.iterdir()} == {
        "ratings.txt.gz": RATINGS,
        "trust.txt.gz": TRUST,
        "readme.txt.gz": README,
    }
    assert os.listdir(data_directory) == ["filmtrust"]  # noqa: PTH208
    assert "Yorke-Smith" in capsys.readouterr().err
    assert download("filmtrust") == main_path
    assert len(server.requested_paths) == 3


def test_progress_bar_is_shown_only_on_a_terminal(tmp_path, monkeypatch, capsys):
    for is_terminal in (False, True):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
        monkeypatch.setenv("TERM", "xterm")
        download("filmtrust", tmp_path / str(is_terminal))
        captured = capsys.readouterr()
        assert (captured.out, "bytes" in captured.err) == ("", is_terminal)
        assert is_terminal or "\n\n" not in captured.err


def test_download_restores_missing_files_and_preserves_user_files(data_directory):
    main_path = download("filmtrust")
    (main_path.parent / "trust.txt.gz").unlink()
    (main_path.parent / "notes.txt").write_text("user data")
    download("filmtrust")
    assert read_gzip(main_path.parent / "trust.txt.gz") == TRUST
    assert (main_path.parent / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("missing", "HTTP status 404"),
        ("corrupt", "wrong checksum"),
        ("truncated", "was interrupted"),
        ("timeout", "timed out"),
    ],
)
def test_failed_download_raises_with_its_cause_and_leaves_no_files(
    server, data_directory, monkeypatch, capsys, fault, reason
):
    server.fault = fault
    server.files["/filmtrust/trust.txt"] = {"missing": None, "corrupt": b"<html>"}.get(fault, TRUST)
    if fault == "timeout":
        monkeypatch.setattr(fetch, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(InputError, match=rf"\A.*127\.0\.0\.1.*{reason}.*\n.*`file=`.*\Z"):
        download("filmtrust")
    assert not list(data_directory.iterdir())
    assert CATALOGUE["filmtrust"].terms in capsys.readouterr().err


def test_keyboard_interrupt_leaves_no_files(data_directory, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(unpack, "_compare_with_benchmarks", interrupt)
    with pytest.raises(KeyboardInterrupt):
        download("filmtrust")
    assert not list(data_directory.iterdir())


def test_file_at_the_destination_is_not_overwritten(write_file, tmp_path):
    user_file = write_file("user data", "filmtrust")
    with pytest.raises(InputError, match="is not a directory"):
        download("filmtrust", tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        download("filmtrust", user_file)
    assert user_file.read_text() == "user data"


def test_local_files_are_identified_by_checksum(server, write_file):
    local_file = write_file(RATINGS, "ratings (1).txt")
    assert read_gzip(download("filmtrust", file=local_file)) == RATINGS
    assert server.requested_paths == ["/filmtrust/trust.txt", "/filmtrust/readme.txt"]
    assert local_file.read_bytes() == RATINGS


def test_unknown_local_file_raises_before_any_request(server, data_directory, write_file):
    with pytest.raises(InputError, match=r"checksum.*\n.*/filmtrust/trust\.txt"):
        download("filmtrust", file=[write_file(RATINGS), write_file(b"other", "trust.txt")])
    with pytest.raises(InputError, match="Cannot read"):
        download("filmtrust", file="absent.zip")
    assert not server.requested_paths
    assert not data_directory.exists()


def test_only_catalogued_archive_members_are_written(server, tmp_path):
    members = {
        "../../frappe.csv": b"user\titem\n",
        "README.txt": README,
        "../out": b"",
        f"{tmp_path}/out": b"",
    }
    server.serve_dataset("frappe", create_zip(members))
    download("frappe")
    written = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {"data/frappe/frappe.csv.gz", "data/frappe/README.txt.gz"}


@pytest.mark.parametrize(("name", "pack"), [("frappe", create_zip), ("lastfm-1k", create_tar)])
def test_missing_archive_member_raises(server, data_directory, name, pack):
    server.serve_dataset(name, pack({"other": b""}))
    with pytest.raises(InputError, match="has no member"):
        download(name)
    assert not list(data_directory.iterdir())


def test_pickle_cannot_run_code(server, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    server.serve_dataset("diginetica", pickle.dumps([Call()]), pickle.dumps(([], [])))
    with pytest.raises(InputError, match="only built-in data"):
        download("diginetica")
    assert not (tmp_path / "ran").exists()


def test_diginetica_prefixes_are_merged_into_sessions(server):
    prefixes = [[4, 5, 6], [4, 5], [4], [8], [8]], [7, 6, 5, 9, 8]
    server.serve_dataset("diginetica", pickle.dumps([[1, 2], [3, 1, 3]]), pickle.dumps(prefixes))
    main_path = download("diginetica")
    assert read_gzip(main_path) == b"1 1 2\n2 3 1 3\n"
    assert read_gzip(main_path.with_name("test.txt.gz")) == b"186671 4 5 6 7\n186672 8 9\n186673 8 8\n"


def test_ml_1m_is_ordered_by_time_and_then_id_without_rare_movies(server, caplog):
    events = [(10, 200), (9, 200), (30, 99)]
    rows = [f"{user}::{movie}::4::{time}\n" for user in (10, 1, 2, 3, 4) for movie, time in events]
    ratings = "".join(rows + [f"{user}::7::4::1\n" for user in (1, 2, 3, 4)]).encode()
    others = {f"ml-1m/{name}": b"" for name in ("movies.dat", "users.dat", "README")}
    server.serve_dataset("ml-1m", create_zip({"ml-1m/ratings.dat": ratings, **others}))
    main_path = download("ml-1m")
    assert read_gzip(main_path).decode() == "".join(f"{user} 30 9 10\n" for user in (1, 2, 3, 4, 10))
    assert read_gzip(main_path.with_name("ratings.dat.gz")) == ratings
    assert "ML-1M.txt differs from the benchmarks' copy" in caplog.text


def test_adjacency_matrix_is_converted_to_histories():
    pairs = scipy.sparse.csr_array(np.array([[1, 0, 1], [0, 1, 0]]))
    scipy.sparse.save_npz(source := io.BytesIO(), scipy.sparse.block_array([[None, pairs], [pairs.T, None]]))
    source.seek(0)
    conversions.convert_adjacency_matrix(source, target := io.BytesIO(), user_count=2)
    assert target.getvalue() == b"0 0 2\n1 1\n"


def test_crlf_is_converted_to_lf(server):
    outputs = CATALOGUE["hetrec-lastfm-2k"].sources[0].outputs
    server.serve_dataset(
        "hetrec-lastfm-2k", create_zip({output.name: b"a\tb\r\n\xe9\t2\r\n" for output in outputs})
    )
    assert read_gzip(download("hetrec-lastfm-2k")) == b"a\tb\n\xe9\t2\n"


def test_lastfm_1k_handles_missing_track_ids_and_unbalanced_quotes(server):
    # The irregular names follow the sample from which `read` detects the dialect.
    rows = ["bo\t2009-05-04T23:08:57Z\ta1\tBand\tt1\tSong"] * 1500 + [
        'al\t2009-05-03T10:00:00Z\t\tBjörn, Jr\t\t"Open 12',
        "al\t2009-05-02T10:00:00Z\t\tBand\t\tTwo\rlines\r",
        'al\t2009-05-01T10:00:00Z\ta1\tBand\tt1\t"Song',
    ]
    name = "lastfm-dataset-1K/userid-timestamp-artid-artname-traid-traname.tsv"
    server.serve_dataset("lastfm-1k", create_tar({"README.txt": README, name: "\n".join(rows).encode()}))
    main_path = download("lastfm-1k")
    assert main_path.name == "plays.csv.gz"
    assert read_gzip(main_path).startswith(b"user,item,time\nbo,t1,2009-05-04T23:08:57Z\n")
    data = jaxrec.read(main_path)
    assert (data.order, len(data), data.source["skipped"]) == ("time", 4, {"duplicate": 1499})
    assert set(data.items.ids) == {"t1", "Band - Two lines", 'Björn, Jr - "Open 12'}


def test_gowalla_is_read_without_options(server):
    rows = [
        f"{user}\t2010-10-1{location}T23:55:27Z\t30.{location}\t-97.5\t{location}\n"
        for user in "01"
        for location in "789"
    ]
    server.serve_dataset("gowalla", gzip.compress("".join(rows).encode()), gzip.compress(b"0\t1\n1\t0\n"))
    main_path = download("gowalla")
    data = jaxrec.read(main_path, friends=main_path.with_name("friends.tsv.gz"))
    assert (data.order, set(data.users.ids), set(data.items.ids)) == ("time", set("01"), set("789"))


def test_dataset_name_resolves_to_its_main_file_unless_the_path_exists(tmp_path, monkeypatch, write_file):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, ("absent.csv", "elsewhere/filmtrust")):
        assert resolve_dataset_path(path) == path
    with pytest.raises(InputError, match="Run `jaxrec download filmtrust`"):
        resolve_dataset_path(Path("filmtrust"))
    assert download("filmtrust") == resolve_dataset_path(Path("filmtrust"))
    write_file("user data", "filmtrust")
    assert resolve_dataset_path(Path("filmtrust")) == Path("filmtrust")


def test_data_directory_precedence_is_argument_then_environment_then_cache(data_directory, monkeypatch):
    assert (get_data_directory("~/sets"), get_data_directory()) == (Path.home() / "sets", data_directory)
    monkeypatch.setenv("JAXREC_DATA", "")
    assert get_data_directory().is_absolute()
    assert "jaxrec" in get_data_directory().parts


def test_resolving_an_ordinary_path_imports_no_slow_module():
    code = (
        "import sys, pathlib, jaxrec.cli.commands.download, jaxrec.data.datasets as d;"
        "d.resolve_dataset_path(pathlib.Path('log.csv'));"
        "assert not {'requests', 'jax', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_command_lists_datasets(server):
    assert re.fullmatch(r"filmtrust  35,497 .* whom\n", run_download().stdout)
    assert not server.requested_paths
    run_download("filmtrust")
    assert run_download().stdout.endswith("downloaded\n")


def test_command_downloads_benchmark_datasets(server, tmp_path, write_file):
    archive = create_zip({"frappe.csv": b"user\titem\n", "README.txt": README})
    server.serve_dataset("frappe", archive)
    server.serve_dataset("lastfm-1k", b"large")
    result = run_download(
        "benchmarks", "frappe", "--to", tmp_path / "sets", "--file", write_file(archive), "--json"
    )
    assert [(entry["name"], entry["log"], entry["downloaded"]) for entry in json.loads(result.stdout)] == [
        ("filmtrust", str(tmp_path / "sets/filmtrust/ratings.txt.gz"), True),
        ("frappe", str(tmp_path / "sets/frappe/frappe.csv.gz"), True),
    ]
    assert all(path.startswith("/filmtrust/") for path in server.requested_paths)
    assert CATALOGUE["frappe"].credit in result.stderr


def test_command_validates_arguments_before_any_request(server):
    with pytest.raises(InputError, match="Did you mean 'filmtrust'"):
        run_download("filmtrust", "filmtrusts")
    with pytest.raises(InputError, match="--file needs a data set name"):
        run_download("--file", "ml-1m.zip")
    assert not server.requested_paths


@pytest.mark.parametrize("dataset", CATALOGUE.values(), ids=CATALOGUE)
def test_each_entry_is_pinned_and_documented(dataset):
    for source in dataset.sources:
        assert source.url.startswith("https://")
        assert "github" not in source.url or re.search("/[0-9a-f]{40}/", source.url)
        assert re.fullmatch("sha256:[0-9a-f]{64}|md5:[0-9a-f]{32}", source.checksum)
        for output in filter(lambda output: output.conversion, source.outputs):
            inspect.signature(getattr(conversions, output.conversion)).bind(None, None, **output.arguments)
    manual = (Path(__file__).parents[2] / "docs/datasets.md").read_text(encoding="utf-8")
    assert re.search(rf"^\|.*`{dataset.name}`.*`{dataset.get_main_path(Path()).name}`", manual, re.MULTILINE)
