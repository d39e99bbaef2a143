"""The passes under `torch.compile`: on the graphs of Dynamo, of stock Inductor and of an export."""
