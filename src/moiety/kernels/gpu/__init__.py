"""The GPU back ends: Moiety's Triton kernels, and torch's `grouped_mm`. `choice` is the way in."""
