"""Tensors between guard bands, watched for any change that a kernel must not make."""
