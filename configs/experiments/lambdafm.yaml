# LambdaFM's three samplers against PRFM's uniform sampler, with each of four losses.
data: hetrec-lastfm-2k/user_artists.dat.gz
metrics: ndcg@10,recall@20,mrr,auc
settings: {epochs: 150, patience: 3}
entrants:
  uniform: {config: ../paper/lambdafm.yaml, sampler: uniform}
  static: {config: ../paper/lambdafm.yaml, sampler: static, rho: 0.3}
  dynamic: {config: ../paper/lambdafm.yaml, sampler: dynamic}
  weighted: {config: ../paper/lambdafm.yaml, sampler: weighted, candidates: 64}
parts:
  cross-entropy: {settings: {loss: cross-entropy}}
  hinge: {settings: {loss: hinge}}
  exponential: {settings: {loss: exponential}}
  fidelity: {settings: {loss: fidelity, l2: 0.003}}
