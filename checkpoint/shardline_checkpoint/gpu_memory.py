"""What a rank sets aside on a GPU. The shards keep to these, and the launcher plans with them."""

# What the process holds outside torch. The driver reports only the card's total.
CONTEXT_BYTES = 512 << 20
# For what warm-up does not show: kernels that are loaded later, and fragmentation.
HEADROOM_BYTES = 1 << 30
# A restarted shard must make a cache of the same size, and may find a little less memory.
RESTART_MARGIN_BYTES = 256 << 20
# At most, for partial results. A graph needs room for those of the longest allowed context.
ATTENTION_SCRATCH_BYTES = 256 << 20
MAX_LOGITS = 1 << 25  # that are held at once
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)  # by default
