# Yuan et al., "BoostFM: Boosted Factorization Machines for Top-N Feature-based Recommendation", IUI 2017: small
# components with the static sampler. The optimiser and l2 are jaxrec's defaults.
model: boostfm
dim: 8
rounds: 8
passes: 50
sampler: static
rho: 0.3
