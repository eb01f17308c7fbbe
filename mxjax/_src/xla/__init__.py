"""Primitives, sharding, and every workaround for the compiler."""
