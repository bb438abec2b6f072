def record_eagerly(work):
    """Like a graph, a replay sees only the tensors that were recorded, and has one result."""
    result = work()
    return lambda: result.copy_(work()), result
