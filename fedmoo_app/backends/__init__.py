"""How a model computes: by autograd, by kernels, or as a batch of clients."""
