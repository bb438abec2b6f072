"""The router's and the shards' processes: started, watched and stopped."""
