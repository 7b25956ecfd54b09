"""The small operations of routing: float32 logits, exact top-k, filling experts to capacity, and counting.

The CPU runs compiled loops. Other devices run the definitions in `plain`, which never wait for the host.
"""

from moiety.kernels.selection.operators import admit, best_in_rows, in_backward, project, softmax_top_k, tally, top_k

__all__ = ["admit", "best_in_rows", "in_backward", "project", "softmax_top_k", "tally", "top_k"]
