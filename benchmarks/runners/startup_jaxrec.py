"""From a CSV file to every user's top 20 with jaxrec. Prints the seconds of each stage as JSON."""

import json
import sys
from time import perf_counter

path, dim, epochs, model_name = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
start_time = perf_counter()

from jaxrec import MODELS, fit, read  # noqa: E402
from jaxrec.engine.timing import Stopwatch  # noqa: E402

model = MODELS[model_name](dim=dim)
seconds = {"imports": perf_counter() - start_time}
with Stopwatch() as reading:
    data = read(path)
with Stopwatch() as training:
    recommender = fit(model, data, epochs=epochs, progress=False)
with Stopwatch() as ranking:
    top_items = [result.items for result in recommender.recommend_many(users=data.users.ids, k=20)]
seconds |= {"reading": reading.seconds, "training": training.seconds, "ranking": ranking.seconds}
print(json.dumps(seconds | {"compilation": training.compile_seconds + ranking.compile_seconds}))
