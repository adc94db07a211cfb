"""Attention on Hopper, in Gluon: loaders feed groups of warps that multiply asynchronously.

These kernels take the same items as the portable one, and leave the same partial results.
"""
