"""Parts for Triton kernels. Importing this needs Triton.

Launch a kernel with `**chained(device)`, and it starts while the one before it still runs. Until it
calls `await_inputs(CHAINED)`, it may read only weights and the batch, and may write nothing.
Weights that the kernel before it produced count as inputs. Every program must make that call.
"""

from corellm.kernels.gpu import Gpu, describe
from corellm.kernels.triton_chain import await_inputs, chained, prefetch
from corellm.kernels.triton_matmul import finish_product, weight_rows
from corellm.kernels.triton_pointwise import silu_gate

__all__ = [
    "Gpu",
    "await_inputs",
    "chained",
    "describe",
    "finish_product",
    "prefetch",
    "silu_gate",
    "weight_rows",
]
