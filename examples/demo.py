"""Trains a small NextItNet on 100,000 MovieLens ratings, and recommends movies."""

import csv
import gzip
from pathlib import Path

import jaxrec

DATA_DIRECTORY = Path(__file__).parent / "movielens"
HISTORIES = [["1", "588", "364"], ["1214", "541", "1240"], ["539", "2424", "2671"]]


def main() -> None:
    data = jaxrec.read(DATA_DIRECTORY / "ratings.csv.gz", min_item_events=5)
    split = jaxrec.split(data)
    print(data)

    model = jaxrec.NextItNet(dim=64, learning_rate=0.003, dropout=0.2, weight_decay=0.2, averaging=0.99)
    recommender = jaxrec.fit(model, split.train, validation=split.validation, epochs=20)
    popularity = jaxrec.fit(jaxrec.Popularity(), split.train, progress=False)

    print(f"\nTrained in {recommender.record['train_seconds']:.0f} s. On each user's last movie:")
    for candidate in (recommender, popularity):
        report = jaxrec.evaluate(candidate, split.test, ["recall@10", "ndcg@10", "recall@20"])
        print(f"  {candidate.model.name:11}", *(f"{name} {value:.4f} " for name, value in report.items()))
    print(report.describe_protocol())

    with gzip.open(DATA_DIRECTORY / "movies.csv.gz", "rt", encoding="utf-8") as file:
        titles = {row["movieId"]: f"{row['title']} ({row['year']})" for row in csv.DictReader(file)}
    for history in HISTORIES:
        print(f"\nAfter {'; '.join(titles[item] for item in history)}:")
        for item in recommender.recommend(history, k=5).items:
            print(f"  {titles[str(item)]}")


if __name__ == "__main__":
    main()
