"""The tensors behind the blocks, and the budget that all models share."""
