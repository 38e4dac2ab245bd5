"""Learners: the interface that `fit` drives, mini-batch gradient descent, and closed-form solutions."""
