"""`compaction-proxy doctor`: a few small calls that say whether the proxy will work with a provider."""
