# Rendle et al., "Factorizing Personalized Markov Chains for Next-Basket Recommendation", WWW 2010: one
# negative per transition. The paper uses SGD, so the learning rate and l2 are jaxrec's defaults.
model: fmc
dim: 64
negatives: 1
