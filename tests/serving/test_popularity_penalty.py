import numpy as np
import pytest
from helpers import ITEM_COUNT, fit, list_queries, make_cyclic_histories, score_all_items

import jaxrec
from jaxrec import InputError, Interactions

SPLIT = jaxrec.split(
    Interactions.from_sequences(make_cyclic_histories() | {"other": ["0", "1", "2", "novel"]}),
    "fraction",
    predict="set",
)
ITEM_COUNTS = dict(zip(SPLIT.train.items.ids, SPLIT.train.item_counts, strict=True))


@pytest.fixture(scope="module", params=[jaxrec.ItemKNN(), jaxrec.EASE()])
def recommender(request):
    return fit(request.param, SPLIT.train)


@pytest.mark.parametrize("penalty", [0, 1.5])
def test_exposure_metrics_match_definitions_on_recommend_results(recommender, penalty):
    _, histories, targets = zip(*list_queries(SPLIT.test), strict=True)
    top_lists = [top.items for top in recommender.recommend_many(histories, k=3, popularity_penalty=penalty)]
    recommended = [item for top in top_lists for item in top]
    exposures = np.array([recommended.count(item) for item in ITEM_COUNTS])
    counts = np.array([ITEM_COUNTS[item] for item in recommended])
    head = set(sorted(ITEM_COUNTS, key=ITEM_COUNTS.get, reverse=True)[: ITEM_COUNT // 5])

    def compute_recall(select_targets):
        return np.mean(
            [
                len(subset & set(top)) / len(subset)
                for top, x in zip(top_lists, targets, strict=True)
                if (subset := select_targets(set(x)))
            ]
        )

    expected = {
        "coverage@3": len(set(recommended)) / ITEM_COUNT,
        "coverage@1": len({top[0] for top in top_lists}) / ITEM_COUNT,
        "gini@3": np.abs(exposures - exposures[:, None]).mean() / (2 * exposures.mean()),
        "novelty@3": -np.log2(counts / len(SPLIT.train)).mean(),
        "popularity@3": counts.mean(),
        "head_recall@3": compute_recall(lambda subset: subset & head),
        "tail_recall@3": compute_recall(lambda subset: subset - head),
    }
    report = jaxrec.evaluate(recommender, SPLIT.test, list(expected), popularity_penalty=penalty)
    assert dict(report) == pytest.approx(expected)
    assert ("popularity penalty is 1.5" in str(report)) == bool(penalty)


def test_penalty_is_scaled_by_range_of_top_scores(recommender):
    unpenalised, popularity = score_all_items(recommender, ["13"]), np.log1p(SPLIT.train.item_counts)
    expected = unpenalised - 2 * np.ptp(unpenalised) * popularity / popularity.max()
    np.testing.assert_allclose(
        score_all_items(recommender, ["13"], popularity_penalty=2), expected, atol=1e-5
    )
    assert recommender.recommend(["13"], allow=[], popularity_penalty=2).items == []
    mean_popularities = [
        jaxrec.evaluate(recommender, SPLIT.test, "popularity@10", popularity_penalty=x)["popularity@10"]
        for x in (0, 1, 4)
    ]
    assert mean_popularities[0] > mean_popularities[1] > mean_popularities[2]


@pytest.mark.parametrize("penalty", [-1, np.nan, "much"])
def test_invalid_penalty_raises(recommender, penalty):
    with pytest.raises(InputError, match="from 0 to 1000"):
        recommender.recommend(["13"], popularity_penalty=penalty)
