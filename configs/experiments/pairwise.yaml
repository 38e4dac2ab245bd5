# BPR's samplers, CLiMF against BPR, and BoostFM by round count.
data: hetrec-lastfm-2k/user_artists.dat.gz
metrics: ndcg@10,recall@20,mrr,auc
parts:
  samplers and CLiMF:
    settings: {epochs: 200, patience: 4}
    entrants:
      most popular: {model: popularity}
      BPR, uniform: {config: ../paper/bpr.yaml}
      BPR, by popularity: {config: ../paper/bpr.yaml, sampler: popularity, popularity_exponent: 1}
      BPR, adaptive: {config: ../paper/bpr.yaml, sampler: adaptive}
      BPR, width 10: {config: ../paper/bpr.yaml, dim: 10}
      CLiMF: {config: ../paper/climf.yaml}
      CLiMF, Adagrad: {config: ../paper/climf.yaml, optimizer: adagrad}
  BoostFM:
    settings: {patience: 8}
    entrants:
      1 of width 8: {config: ../paper/boostfm.yaml, rounds: 1}
      2 of width 8: {config: ../paper/boostfm.yaml, rounds: 2}
      4 of width 8: {config: ../paper/boostfm.yaml, rounds: 4}
      8 of width 8: {config: ../paper/boostfm.yaml, rounds: 8}
      1 of width 64: {config: ../paper/boostfm.yaml, rounds: 1, dim: 64}
