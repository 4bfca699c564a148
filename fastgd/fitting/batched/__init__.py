"""Moments and solved score functions for a batch of models."""
