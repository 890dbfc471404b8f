"""Contractions of tensors that torch can differentiate, batch and trace."""
