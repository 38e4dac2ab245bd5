"""`option` with the bounds and the search range of each common kind of hyperparameter."""

from functools import partial

from jaxrec.models.options import LinearRange, LogRange, option

penalty_option = partial(option, least=0, traced=True, search=LogRange(10))
scale_option = partial(option, above=0, traced=True, search=LogRange(5))
weight_option = partial(option, most=1, traced=True, search=LogRange(5, maximum=1))
exponent_option = partial(option, least=0, traced=True)
dropout_option = partial(option, least=0, below=1, traced=True, search=LinearRange(0.01, 0.7))
training_size_option = partial(option, least=1, affects_memory="training")
