"""Accuracy on public data, through the `jaxrec train` command. Epochs are chosen on validation."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import results_file

CONFIGS = Path(__file__).parents[1] / "configs"
QUICK, QUICK_SCAN, PAPER, CASER = (
    ["--config", str(CONFIGS / f"{name}.yaml")]
    for name in ("quick", "quick-gated-scan", "paper/nextitnet", "paper/caser")
)
CASER_PROTOCOL = [
    "--split",
    "fraction",
    "--predict",
    "set",
    "--seen",
    "remove",
    "--metrics",
    "map",
    "--validation-metric",
    "map",
    "--refit",
]
LEAVE_LAST_OUT = ["--split", "last", "--seen", "remove"]
BEAUTY, YELP, ML_1M = "amazon-beauty/Beauty.txt.gz", "yelp-s3rec/Yelp.txt.gz", "ml-1m/ML-1M.txt.gz"
GOWALLA, GOWALLA_TEST = "gowalla-lightgcn/train.txt.gz", "gowalla-lightgcn/test.txt.gz"
TIMED_BEAUTY, TIMED_ML_1M, SHOP = (
    "amazon-beauty/Beauty.inter.gz",
    "ml-1m/ratings.dat.gz",
    "shop-events/events.csv.gz",
)
ML_1M_PROTOCOL = [*LEAVE_LAST_OUT, "--min-item-events", "5"]
BEAUTY_TEXT = ["--item-features", "{data}/amazon-beauty/Beauty.item.gz", "--item-text", "title,categories"]
SHOP_PROTOCOL = ["--user-column", "user_id", "--min-user-events", "2", "--min-item-events", "5"]
FRAPPE = "frappe/frappe.csv.gz"
# The column "cost" describes the app, so it would leak the target.
FRAPPE_CONTEXT = ["--context", "daytime,weekday,isweekend,homework,weather,country,city"]


class Run(NamedTuple):
    """One training command. Paths are relative to the data directory. `goals` holds each metric's minimum."""

    train_path: str
    arguments: list[str]
    goals: dict[str, float]
    test_path: str | None = None


def create_gru4rec_run(settings: str, recall: float, mrr: float) -> Run:
    """Returns a run whose goals are 0.01 below the official code's results with the same `settings`."""
    common_settings = "layers=100,batch_size=32,dropout_p_embed=0.1,n_sample=2048,n_epochs=5"
    train, test = (f"yoochoose-100k/yoochoose-clicks-100k_{part}.txt.gz" for part in ("train_full", "test"))
    arguments = ["--config", f"{common_settings},{settings}", "--split", "none", "--seen", "keep"]
    return Run(train, arguments, {"recall@20": recall, "mrr@20": mrr}, test)


def create_gowalla_run(model: str, dim: int | None, recall: float | None) -> Run:
    arguments = ["--model", model, "--order", "none", "--refit"]
    if dim:
        arguments += ["--set", f"dim={dim}"]
    return Run(GOWALLA, arguments, {"recall@20": recall} if recall else {}, GOWALLA_TEST)


def create_tuned_run(name: str, recall: float) -> Run:
    """Returns a run without validation, since the config fixes the number of epochs."""
    arguments = ["--config", str(CONFIGS / f"tuned/{name}.yaml"), "--order", "none", "--split", "none"]
    return Run(GOWALLA, arguments, {"recall@20": recall}, GOWALLA_TEST)


RUNS = {
    "beauty-quick": Run(TIMED_BEAUTY, LEAVE_LAST_OUT + QUICK, {"ndcg@10": 0.055}),
    "ml-1m-quick": Run(TIMED_ML_1M, ML_1M_PROTOCOL + QUICK, {"ndcg@10": 0.20}),
    "beauty": Run(TIMED_BEAUTY, LEAVE_LAST_OUT, {"ndcg@10": 0.0611}),
    "beauty-text": Run(TIMED_BEAUTY, LEAVE_LAST_OUT + BEAUTY_TEXT, {"ndcg@10": 0.065}),
    "yelp": Run(YELP, LEAVE_LAST_OUT, {"ndcg@10": 0.028}),
    "ml-1m": Run(TIMED_ML_1M, ML_1M_PROTOCOL, {"ndcg@10": 0.22}),
    "ml-1m-request-time": Run(
        TIMED_ML_1M, [*ML_1M_PROTOCOL, "--set", "use_request_time=true"], {"ndcg@10": 0.24}
    ),
    **{
        f"shop-{model}": Run(SHOP, [*SHOP_PROTOCOL, "--model", model], {})
        for model in ("nextitnet", "session-popularity", "last-item-knn", "gru4rec")
    },
    "diginetica": Run(
        "diginetica/train.txt.gz", ["--seen", "keep"], {"recall@20": 0.5335}, "diginetica/test.txt.gz"
    ),
    "gru4rec-cross-entropy": create_gru4rec_run(
        "loss=cross-entropy,learning_rate=0.1,sample_alpha=0.75,logq=1", 0.6682, 0.3430
    ),
    "gru4rec-bpr-max": create_gru4rec_run(
        "loss=bpr-max,learning_rate=0.05,momentum=0.2,sample_alpha=0.5,bpreg=1,elu_param=0.5", 0.6716, 0.3593
    ),
    "caser": Run(ML_1M, CASER_PROTOCOL + CASER, {"map": 0.16}),
    "gated-scan-quick": Run(ML_1M, LEAVE_LAST_OUT + QUICK_SCAN, {"recall@10": 0.325, "ndcg@10": 0.195}),
    "gated-scan": Run(
        ML_1M, [*LEAVE_LAST_OUT, "--model", "gated-scan"], {"recall@10": 0.360, "ndcg@10": 0.220}
    ),
    "sasrec": Run(ML_1M, [*LEAVE_LAST_OUT, "--model", "sasrec"], {"recall@10": 0.340, "ndcg@10": 0.205}),
    "paper": Run(ML_1M, LEAVE_LAST_OUT + PAPER, {"recall@10": 0.275, "ndcg@10": 0.160}),
    "gowalla": Run(GOWALLA, ["--order", "none"], {"recall@20": 0.188}, GOWALLA_TEST),
    "gowalla-fbgd": create_gowalla_run("fbgd", 64, 0.146),
    "gowalla-ials": create_gowalla_run("ials", 64, 0.149),
    "gowalla-ials-128": create_gowalla_run("ials", 128, 0.161),
    "gowalla-eals": create_gowalla_run("eals", 64, 0.149),
    "gowalla-icd": create_gowalla_run("icd", 64, 0.149),
    "gowalla-bpr": create_gowalla_run("bpr", 64, 0.143),
    "gowalla-gbpr": create_gowalla_run("gbpr", 64, 0.143),
    "gowalla-lambdafm": create_gowalla_run("lambdafm", 64, 0.172),
    "gowalla-item-knn": create_gowalla_run("item-knn", None, 0.120),
    "gowalla-user-knn": create_gowalla_run("user-knn", None, None),
    "gowalla-ensemble": create_gowalla_run("ensemble", None, None),
    **{
        f"ml-1m-{model}": Run(ML_1M, ["--model", model, "--order", "none", "--refit"], {})
        for model in ("ease", "item-knn", "ials")
    },
    "gowalla-bpr-tuned": create_tuned_run("gowalla-bpr", 0.16),
    "gowalla-boostfm-tuned": create_tuned_run("gowalla-boostfm", 0.1824),
    **{
        f"{name}-{model}": Run(path, ["--model", model, "--split", "random"], {})
        for name, path in {
            "ml-100k": "ml-100k/u.data.gz",
            "lastfm-2k": "hetrec-lastfm-2k/user_artists.dat.gz",
            "frappe": FRAPPE,
        }.items()
        for model in ("fbgd", "ials")
    },
    "frappe-context": Run(FRAPPE, FRAPPE_CONTEXT, {}),
    "frappe-no-context": Run(FRAPPE, [*FRAPPE_CONTEXT, "--set", "use_context=false"], {}),
    "ml-1m-fbgd": Run(ML_1M, [*LEAVE_LAST_OUT, "--model", "fbgd"], {}),
    "ml-1m-fbgd-previous": Run(
        ML_1M, [*LEAVE_LAST_OUT, "--model", "fbgd", "--set", "use_previous=true", "--epochs", "40"], {}
    ),
}


def measure_accuracy(name: str, data_directory: Path, seed: int = 0) -> dict[str, Any]:
    run, start_time = RUNS[name], time.perf_counter()
    test = ["--test", str(data_directory / run.test_path)] if run.test_path else []
    with tempfile.TemporaryDirectory() as directory:
        command = [
            "train",
            str(data_directory / run.train_path),
            *(argument.format(data=data_directory) for argument in run.arguments),
            *test,
            "--seed",
            str(seed),
            "--json",
        ]
        output = subprocess.check_output(
            [sys.executable, "-m", "jaxrec", *command, "--out", f"{directory}/model"]
        )
    result = json.loads(output)
    is_met = all(result["test"][metric] >= goal for metric, goal in run.goals.items())
    summary = "  ".join(
        f"{metric} {result['test'][metric]:.4f} (goal {goal})" for metric, goal in run.goals.items()
    )
    summary = summary or "  ".join(
        f"{metric} {result['test'][metric]:.4f} (popularity {result['popularity'][metric]:.4f})"
        for metric in ("recall@10", "ndcg@10", "recall@20", "new_ndcg@10")
        if metric in result["popularity"]
    )
    print(f"{name}: {summary}, epoch {result['best_epoch']} of {result['epochs']}", flush=True)
    return result | {
        "goals": run.goals,
        "goals_met": is_met,
        "wall_seconds": time.perf_counter() - start_time,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets; see docs/performance.md")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "accuracy.json")
    arguments = parser.parse_args()
    results = {}
    for name in arguments.runs:
        results[name] = measure_accuracy(name, arguments.data, arguments.seed)
        results_file.write_results(arguments.out, results)


if __name__ == "__main__":
    main()
