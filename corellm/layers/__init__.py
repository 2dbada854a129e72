"""What models are built from. docs/plugins.md explains how.

A model made of these gets paging, CUDA graphs, several ranks and every plugin's features.
"""

from corellm.kernels.batch import Batch, upload
from corellm.kernels.experts import Routes
from corellm.layers.attention import Attention, SelfAttention
from corellm.layers.caches import PagedCache, StateCache
from corellm.layers.context import LayerContext
from corellm.layers.decoder import CausalLM, Decoder, DecoderLayer, GatedMLP, SparseMLP
from corellm.layers.experts import Experts, Router
from corellm.layers.files import tensor_readers
from corellm.layers.latent import LatentAttention
from corellm.layers.linear import (
    ColumnLinear,
    Embedding,
    LayerHook,
    OutputHead,
    Projection,
    QKVLinear,
    RowLinear,
    ShardedLayer,
    projections,
)
from corellm.layers.model import Encoder, Model
from corellm.layers.norm import GatedRMSNorm, RMSNorm, ZeroCenteredRMSNorm
from corellm.layers.parallel import Group
from corellm.layers.recurrent import GatedDeltaRule, ShortConvolution
from corellm.layers.rotary import Rotary
from corellm.layers.stages import Stage
from corellm.layers.storage import Storage, WeightFormat
from corellm.layers.stored import StoredTensor

__all__ = [
    "Attention",
    "Batch",
    "CausalLM",
    "ColumnLinear",
    "Decoder",
    "DecoderLayer",
    "Embedding",
    "Encoder",
    "Experts",
    "GatedDeltaRule",
    "GatedMLP",
    "GatedRMSNorm",
    "Group",
    "LatentAttention",
    "LayerContext",
    "LayerHook",
    "Model",
    "OutputHead",
    "PagedCache",
    "Projection",
    "QKVLinear",
    "RMSNorm",
    "Rotary",
    "Router",
    "Routes",
    "RowLinear",
    "SelfAttention",
    "ShardedLayer",
    "ShortConvolution",
    "SparseMLP",
    "Stage",
    "StateCache",
    "Storage",
    "StoredTensor",
    "WeightFormat",
    "ZeroCenteredRMSNorm",
    "projections",
    "tensor_readers",
    "upload",
]
