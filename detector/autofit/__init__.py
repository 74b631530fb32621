"""What the data and the budget ask of the model, and check-data."""
