"""Stored models at work: replaying, comparing, timing, serving, deploying and rolling out."""
