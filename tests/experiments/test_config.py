"""Syntax variants, errors and size limits of config and experiment files."""

import subprocess
import sys

import pytest

from jaxrec import InputError, models
from jaxrec.experiments.assignments import parse_settings
from jaxrec.experiments.config import Config
from jaxrec.experiments.reproduction import load_experiment
from jaxrec.experiments.yaml_loader import MAX_BYTES, MAX_DEPTH, parse_yaml

CONFIG = "model: nextitnet\nepochs: 10\ndim: 32\nlearning_rate: 0.001\ndilations: [1, 2]\n"
GRU4REC_STRING = "loss=bpr-max,layers=8/8,learning_rate=0.05,n_epochs=5"
EXPERIMENT = """\
data: log.csv
train_seconds: 1.5
splitting: {method: fraction, test_fraction: 0.1}
entrants:
  a: &small {model: mf, dim: 8}
  b: {<<: *small, dim: 4}
"""


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONFIG.replace("\n", "\r\n"),
        CONFIG.upper(),
        CONFIG.replace("_", "-"),
        CONFIG.replace("_", " "),
        CONFIG.replace(": ", ":\t").replace("\n", "\t\n"),
        CONFIG.replace(": ", ":\xa0"),
        CONFIG.replace("32", "032").replace("10\n", "010\n"),
        CONFIG.replace("0.001", "1e-3"),
        CONFIG.replace("[1, 2]", "1,2"),
    ],
)
def test_config_accepts_syntax_variants(write_file, text):
    config = Config.load(write_file(text, "config.yaml"))
    expected = models.NextItNet(dim=32, learning_rate=0.001, dilations=(1, 2))
    assert (config.epochs, models.create_model(config.model, config.options)) == (10, expected)


@pytest.mark.parametrize(
    "text",
    [
        GRU4REC_STRING.replace("n_epochs", "N-Epochs"),
        GRU4REC_STRING.replace(",", ",\n"),
        "# Best\n" + GRU4REC_STRING,
    ],
)
def test_gru4rec_string_accepts_syntax_variants(write_file, text):
    assert Config.load(write_file(text, "best.txt")) == Config.load(GRU4REC_STRING)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "dim: 8", "'dim' is given twice, on lines 3 and 6"),
        (CONFIG + "Learning-Rate: 1", "'learning_rate' is given twice"),
        (CONFIG.replace("0.001", "0,001"), "learning_rate cannot be '0,001'.*a decimal point"),
        (CONFIG.replace("10\n", "1:30\n"), "epochs must be a non-negative integer.*'1:30'"),
        (CONFIG.replace("nextitnet", ""), "model has no value"),
        (CONFIG.replace(":", " ="), "line 1: write `name: value`, as in `model: nextitnet`"),
        (CONFIG.replace("dim: ", "dim:"), "line 3: write `name: value`, as in `dim: 32`"),
        ("loss = hinge\ndim = 8\n", "line 1: write `name: value`"),
        (CONFIG.replace("dim", "\tdim"), "line 3: indent with spaces"),
        (CONFIG + "#" + "é" * (MAX_BYTES // 2), "over 65,536 bytes"),
        (GRU4REC_STRING + ",loss=top1", "'loss' is given twice"),
        (GRU4REC_STRING + ",epochs=3", "'epochs' is given twice"),
        (GRU4REC_STRING.replace("0.05", "0,05"), "learning_rate cannot be '0,05'"),
        (GRU4REC_STRING.replace(",", ";"), "Put commas between"),
        ("gru4rec_params = {'loss': 'bpr', 'loss': 'top1'}", "'loss' is given twice"),
        ("gru4rec_params = OrderedDict([('loss', 'bpr')], loss='top1')", "'loss' is given twice"),
        ("gru4rec_params = OrderedDict([\n('momentum', 0,05)])", "See line 2"),
    ],
    ids=lambda text: text[-30:],
)
def test_ambiguous_config_raises(write_file, text, message):
    with pytest.raises(InputError, match=message):
        Config.load(write_file(text, "config.yaml"))


def test_options_that_a_later_setting_makes_inapplicable_are_inactive():
    bm25 = Config("item-knn").apply_settings({"similarity": "bm25", "k1": 2})
    cosine = bm25.apply_settings({"similarity": "cosine"})
    assert cosine.options == {"similarity": "cosine"}
    assert cosine.apply_settings({"similarity": "bm25"}) == bm25


def test_explicit_inapplicable_option_is_rejected_after_later_settings():
    config = Config("item-knn").apply_settings({"k1": 2}).apply_settings({"epochs": 1})
    with pytest.raises(InputError, match="'k1' applies only when"):
        models.create_model(config.model, config.options)


def test_shared_settings_skip_inapplicable_options():
    config = Config("item-knn").apply_shared_settings({"k1": 2, "neighbours": 5, "dim": 8})
    assert config.options == {"neighbours": 5}
    assert config.apply_settings({"similarity": "bm25"}).options["k1"] == 2


def test_later_setting_overrides_earlier():
    assert parse_settings(["dim=8,blocks=1", "DIM=4"]) == {"dim": "4", "blocks": "1"}


@pytest.mark.parametrize(
    "text",
    [
        EXPERIMENT,
        EXPERIMENT.replace("data", "Data").replace("_", "-"),
        EXPERIMENT.replace("0.1", "1e-1").replace("1.5", '"1.5"'),
    ],
)
def test_experiment_accepts_syntax_variants(write_file, text):
    (part,) = load_experiment(path := write_file(text, "e.yaml")).values()
    assert (part.data, part.train_seconds) == ("log.csv", 1.5)
    assert part.splitting == {"method": "fraction", "test_fraction": 0.1}
    assert part.build_configs(path) == {
        "a": Config("mf", options={"dim": 8}),
        "b": Config("mf", options={"dim": 4}),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPERIMENT + "  a: {model: ease}", "'a' is given twice, on lines 5 and 7"),
        (EXPERIMENT.replace("1.5", "1,5"), "train_seconds cannot be '1,5'"),
        (EXPERIMENT.replace("0.1", "some"), "test_fraction must be a number"),
        (EXPERIMENT.replace(": fraction", ": Fraction"), "Did you mean 'fraction'"),
    ],
)
def test_ambiguous_experiment_raises(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_experiment(write_file(text, "e.yaml"))


def test_nesting_up_to_max_depth_is_accepted():
    deepest = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert str(parse_yaml(deepest, "a")) == deepest
    with pytest.raises(InputError, match="over 10 levels"):
        parse_yaml(f"[{deepest}]", "a")


def create_alias_expansion(first, template):
    """Returns YAML in which each line references the previous one 30 times: over 20 billion copies of `first`."""
    lines = (f"a{n + 1}: &a{n + 1} " + template.format(", ".join([f"*a{n}"] * 30)) for n in range(7))
    return "\n".join([f"a0: &a0 {first}", *lines])


MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
import psutil
from jaxrec import InputError
from jaxrec.experiments.config import Config
from jaxrec.experiments.reproduction import load_experiment

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (256 << 20),) * 2)
for path in map(Path, sys.argv[1:]):
    for load in (Config.load, load_experiment):
        try:
            print("loaded", len(load(path)))
        except InputError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_oversized_files_are_rejected_within_memory_limit(write_file):
    expected = {
        create_alias_expansion("lol", "[{}]"): "with its aliases expanded",
        create_alias_expansion("{x: 1}", "{{<<: [{}]}}"): "over 10 levels",
        "a: &a " + "x" * 40_000 + "\nb: [*a, *a]": "with its aliases expanded",
        "a: &a [*a]": "over 10 levels",
        "a: " + "[" * 30_000 + "]" * 30_000: "over 10 levels",
        "a: " + "{a: " * 12_000: "over 10 levels",
        "- " * 30_000: "over 10 levels",
        "a: 1\n" * 100_000: "over 65,536 bytes",
    }
    paths = [write_file(text, f"{number}.yaml") for number, text in enumerate(expected)]
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *paths], capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    messages = [message for message in expected.values() for _ in range(2)]  # One for each loader.
    for line, message in zip(process.stdout.splitlines(), messages, strict=True):
        assert line.startswith("The config") and message in line
