"""Prefill on Hopper, in Gluon: loaders feed two groups of warps that multiply asynchronously.

It takes the same items as the portable kernel, and leaves the same partial results.
"""
