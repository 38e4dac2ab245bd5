# Tang and Wang, "Personalized Top-N Sequential Recommendation via Convolutional Sequence Embedding", WSDM 2018,
# with the defaults of the authors' PyTorch code. Their protocol:
#   --split fraction --predict set --seen remove --metrics map,precision@10,recall@10 --validation-metric map --refit
model: caser
epochs: 50
dim: 50
length: 5
horizon: 3
use_user: true
horizontal_filters: 16
vertical_filters: 4
filter_activation: relu
activation: relu
dropout: 0.5
loss: logistic
negatives: 3
sub_sessions: false
batch_size: 512
learning_rate: 0.001
l2: 1.0e-6
