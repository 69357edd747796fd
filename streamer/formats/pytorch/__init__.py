"""The formats of `torch.save`, read without torch and without running a pickle."""
