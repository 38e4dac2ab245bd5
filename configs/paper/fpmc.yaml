# Rendle et al., "Factorizing Personalized Markov Chains for Next-Basket Recommendation", WWW 2010: one
# negative for each transition. The paper uses plain descent, so the rate and the penalty are jaxrec's.
model: fpmc
dim: 64
negatives: 1
