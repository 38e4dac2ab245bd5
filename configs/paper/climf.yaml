# Shi et al., "CLiMF: Learning to Maximize Reciprocal Rank with Collaborative Less-is-More Filtering", RecSys 2012,
# with LibRec's dim and the paper's SGD. The learning rate and l2 are jaxrec's defaults.
model: climf
dim: 10
optimizer: sgd
learning_rate: 0.01
