# Yuan et al., "fBGD: Learning Embeddings From Positive Unlabeled Data with BGD", UAI 2018, with the settings of
# the authors' code. Their negative_weight does not transfer between datasets, so it stays auto.
model: fbgd
epochs: 300
dim: 20
learning_rate: 0.05
l2: 0.001
