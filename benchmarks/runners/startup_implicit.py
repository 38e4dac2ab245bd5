"""From a CSV file to every user's top 20 with implicit. Prints the seconds of each stage as JSON."""

import json
import sys
from time import perf_counter

path, dim, epochs = sys.argv[1], *map(int, sys.argv[2:])
times = {"start": perf_counter()}

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from implicit.als import AlternatingLeastSquares  # noqa: E402
from scipy import sparse  # noqa: E402

times["imports"] = perf_counter()
table = pd.read_csv(path)
(rows, users), (columns, items) = pd.factorize(table["user"]), pd.factorize(table["item"])
pairs = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)))
times["reading"] = perf_counter()
model = AlternatingLeastSquares(dim, alpha=60, regularization=10, iterations=epochs, use_gpu=False)
model.fit(pairs, show_progress=False)
times["training"] = perf_counter()
top_items = items.to_numpy()[model.recommend(np.arange(len(users)), pairs, N=20)[0]]
times["ranking"] = perf_counter()
print(json.dumps(dict(zip(list(times)[1:], np.diff(list(times.values())), strict=True))))
