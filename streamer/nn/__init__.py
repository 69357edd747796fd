"""Loading into a `torch.nn.Module`."""
