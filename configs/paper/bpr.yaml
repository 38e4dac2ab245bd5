# Rendle et al., "BPR: Bayesian Personalized Ranking from Implicit Feedback", UAI 2009: no biases, SGD.
model: bpr
dim: 30
item_bias: false
optimizer: sgd
learning_rate: 0.05
