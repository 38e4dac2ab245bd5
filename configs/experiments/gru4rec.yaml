# GRU4Rec against the four baselines of Hidasi et al. (2016), and the losses of Hidasi and Karatzoglou (2018).
data: yoochoose-100k/yoochoose-clicks-100k_train_full.txt.gz
splitting: {test: yoochoose-100k/yoochoose-clicks-100k_test.txt.gz, seen: keep}
metrics: mrr@20,recall@20
settings: {patience: 2}
entrants:
  popularity: {model: popularity}
  session popularity: {model: session-popularity}
  item-knn: {model: last-item-knn}
  BPR-MF: {config: ../paper/bpr.yaml, fold_in: mean, epochs: 200}
  cross-entropy: {config: ../paper/gru4rec.yaml}
  BPR-max: {config: ../paper/gru4rec.yaml, loss: bpr-max, learning_rate: 0.05, momentum: 0.2, popularity_exponent: 0.5}
  TOP1-max: {config: ../paper/gru4rec.yaml, loss: top1-max, learning_rate: 0.05, momentum: 0.2, popularity_exponent: 0.5}
  BPR: {config: ../paper/gru4rec.yaml, loss: bpr, learning_rate: 0.05, momentum: 0.2, popularity_exponent: 0.5}
  TOP1: {config: ../paper/gru4rec.yaml, loss: top1, learning_rate: 0.05, momentum: 0.2, popularity_exponent: 0.5}
