# Tang and Wang's Caser with the loss of Yuan et al., WSDM 2019: a full softmax on the next item, with
# sub-sessions. The Caser of Yuan et al. has different filters and no hidden layer; see docs/reproduction.md.
model: caser
dim: 64
horizon: 1
use_user: false
loss: softmax
sub_sessions: true
