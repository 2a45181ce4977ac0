"""The linear state-space model that an SDE can start from, identified from the data."""
