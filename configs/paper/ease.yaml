# Steck, "Embarrassingly Shallow Autoencoders for Sparse Data", WWW 2019: no degree normalisation. The paper tunes l2.
model: ease
count_l2: 0
user_exponent: 0
item_exponent: 0
