# He and McAuley, "Fusing Similarity Models with Markov Chains for Sparse Sequential Recommendation", ICDM 2016.
# The paper uses SGD, so the learning rate and l2 are jaxrec's defaults.
model: fossil
dim: 10
length: 3
alpha: 0.2
negatives: 1
