"""Works beside a PACS: it receives or pulls studies, scores them, and sends the results back.

`node.py` is `mmrnet serve`, `batching.py` is `mmrnet batch`, and `query.py` is the pull.
"""
