"""Runs the manual's examples for one epoch on synthetic files, and checks its links and reference pages."""

import contextlib
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import CONFIG_DIRECTORY

import jaxrec
from jaxrec.models.base import Schedule

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Examples that need the network, and usage lines with optional arguments.
SKIPPED_EXAMPLES = re.compile(r"download|reproduce|item.text|ml-100k|\[--")


def extract_examples(page):
    """Yields (language, code) for each Python block, and for each jaxrec command in a shell block."""
    for language, code in re.findall(
        r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M
    ):
        lines = [line for line in code.replace("\\\n", "").splitlines() if line.startswith("jaxrec ")]
        yield from (
            (language, x)
            for x in ([code] if language == "python" else lines)
            if not SKIPPED_EXAMPLES.search(x)
        )


def write_example_files():
    rng, event_count = np.random.default_rng(0), 1800
    context_values = {
        "device": ["phone", "desk"],
        "hour": [9, 10],
        "daytime": ["evening", "noon"],
        "city": ["Rome", "Oslo"],
    }
    events = pd.DataFrame(
        {
            "user": np.arange(event_count) % 90,
            "item": rng.integers(1, 130, event_count),
            "time": 1.7e9 + np.arange(event_count),
        }
    )
    ratings = events.assign(
        rating=rng.integers(1, 6, event_count),
        **{name: rng.choice(x, event_count) for name, x in context_values.items()},
    )
    movies = pd.DataFrame(
        {"item": range(1, 130), "title": "A film", "genre": rng.choice(["sad", "glad"], 129)}
    )
    tables = {
        "clicks.csv": events,
        "this_week.csv": events[:600].assign(
            user=events.user + 5, item=events.item + 3, time=events.time + event_count
        ),
        "ratings.csv": ratings,
        "pairs.csv": events[["user", "item"]][:5],
        "tags.csv": events.rename(columns={"item": "tag"}).assign(movie=rng.integers(338, 341, event_count)),
        "movies.csv": movies,
        "arrivals.csv": movies[:2].assign(item=[500, 501]),
        "vectors.csv": movies[["item"]].assign(vector=rng.normal(size=(129, 3)).tolist()),
        "new_vectors.csv": pd.DataFrame({"item": [500], "vector": [[0.1, 0.2, 0.3]]}),
        "users.csv": pd.DataFrame({"user": range(90), "age": [30, 40] * 45, "gender": list("FFM") * 30}),
        "train.tsv": events[events.user < 80],
        "test.tsv": events[events.user >= 80],
        "shop.inter": events.set_axis(["user_id:token", "item_id:token", "timestamp:float"], axis=1),
        "shop.item": movies[["item", "genre"]].set_axis(["item_id:token", "genre:token"], axis=1),
    }
    for name, table in tables.items():
        table.to_csv(name, index=False, sep="," if name.endswith(".csv") else "\t")
    for name, text in {
        "histories.txt": "1,2,3\n4,5\n",
        "in_stock.txt": "1\n2\n",
        "sold_out.txt": "3\n",
    }.items():
        Path(name).write_text(text)
    Path("configs").symlink_to(CONFIG_DIRECTORY)


@pytest.fixture(scope="module")
def predefined_variables(tmp_path_factory):
    """The variables that an example may use without defining them."""
    with contextlib.chdir(tmp_path_factory.mktemp("manual")):
        write_example_files()
        data = jaxrec.read("clicks.csv")
    split = jaxrec.split(data)
    recommender = jaxrec.fit(jaxrec.NextItNet(), split.train, epochs=1)
    return {"jaxrec": jaxrec, "data": data, "split": split, "recommender": recommender}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(extract_examples(page))], ids=lambda page: page.stem
)
def test_examples_run(page, predefined_variables, run_cli, monkeypatch):
    for model in jaxrec.MODELS.values():
        monkeypatch.setattr(model, "schedule", Schedule())
    monkeypatch.setattr(
        "jaxrec.experiments.comparison.list_applicable_models", lambda train: ["ease", "popularity"]
    )
    write_example_files()
    namespace = dict(predefined_variables)
    namespace["recommender"].save("model")
    for language, code in extract_examples(page):
        if language == "python":
            exec(code, namespace)
            continue
        command, *arguments = shlex.split(code.replace("DATA", "clicks.csv"), comments=True)[1:]
        output = run_cli(command, *arguments, *(["--trials", "2"] if command == "tune" else []))
        assert output or "--out" in arguments


def test_options_page_is_up_to_date(run_cli):
    assert (ROOT / "docs/options.md").read_text(encoding="utf-8") == run_cli("models --markdown")


def test_every_public_name_is_in_the_api_reference():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    assert set(jaxrec.__all__) - set(re.findall(r"\w+", text)) <= {"__version__"}


def test_every_model_is_in_the_manual_and_among_the_public_names():
    public = {name: getattr(jaxrec, name) for name in jaxrec.__all__}
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    for name, model in jaxrec.MODELS.items():
        assert public[model.__name__] is model
        assert f"`{name}`" in page and f"`{model.__name__}`" in page


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / file if file else page).read_text(encoding="utf-8")
        assert not anchor or anchor in [
            re.sub(r"\W+", "-", x.lower()) for x in re.findall(r"^#+ (.*)", text, re.M)
        ]
