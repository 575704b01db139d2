"""The kernels that normalise and rotate q and k: alone, backwards, and on the way to a cache.

A program takes a tile of whole rows of q or of k. RoPE mixes each column with a partner. Loading the row again in the
partners' order hits the cache, and serves both pairings and any rotary dim.
"""
