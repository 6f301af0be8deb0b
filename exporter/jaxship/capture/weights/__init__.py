"""Weights, wherever they are held, read in bounded chunks."""
