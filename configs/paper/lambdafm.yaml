# Yuan et al., "LambdaFM: Learning Optimal Ranking with Factorization Machines Using Lambda Surrogates", CIKM 2016,
# with the sampling of the authors' code: uniform users and ten candidates. The optimiser and l2 are jaxrec's defaults.
model: lambdafm
dim: 30
item_bias: true
activity_exponent: 0
sampler: dynamic
candidates: 10
rho: 0.1
