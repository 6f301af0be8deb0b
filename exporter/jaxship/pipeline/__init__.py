"""The stages that every driver shares, joined in order."""
