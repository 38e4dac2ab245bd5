"""The `Objective` interface of gradient descent, and losses and samplers that operate on arrays."""
