# Weighting schemes for unobserved pairs; fBGD against negative sampling; gradient descent with shared features.
data: hetrec-lastfm-2k/user_artists.dat.gz
metrics: ndcg@10,recall@20,mrr,auc
parts:
  weights:
    settings: {dim: 20, epochs: 20, patience: 3}
    entrants:
      AMAN: {model: wals, scheme: aman}
      AMAU: {model: wals, scheme: amau}
      uniform: {model: wals, scheme: uniform}
      by user: {model: wals, scheme: user}
      by item: {model: wals, scheme: item}
      by popularity: {model: eals}
  equal time:
    train_seconds: 5
    settings: {dim: 20, epochs: 2000, patience: 10}
    entrants:
      fBGD: {config: ../paper/fbgd.yaml}
      fBGD, jaxrec's penalty: {model: fbgd}
      uniform sampling: {config: ../paper/lambdafm.yaml, sampler: uniform}
      dynamic sampling: {config: ../paper/lambdafm.yaml}
  instability:
    data: frappe/frappe.csv.gz
    reading: {context: "daytime,weekday,isweekend,homework,weather,country,city"}
    metrics: ndcg@10,recall@20
    settings: {epochs: 100}
    entrants:
      Adagrad: {config: ../paper/fbgd.yaml}
      descent at 0.001, ids alone: {config: ../paper/fbgd.yaml, optimizer: descent, learning_rate: 0.001, use_context: false}
      descent at 0.001: {config: ../paper/fbgd.yaml, optimizer: descent, learning_rate: 0.001}
      descent at 0.0001: {config: ../paper/fbgd.yaml, optimizer: descent, learning_rate: 0.0001}
      descent at 0.00001: {config: ../paper/fbgd.yaml, optimizer: descent, learning_rate: 0.00001}
      descent at 0.000001: {config: ../paper/fbgd.yaml, optimizer: descent, learning_rate: 0.000001}
