"""Array frameworks other than PyTorch, called by the names of PyTorch's operators."""
