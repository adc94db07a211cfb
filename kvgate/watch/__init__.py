"""`kvgate watch`: judge a real vLLM server while it serves.

Each of the server's workers runs the code in `in_server`, which only copies tensors and sends them
away. kvgate's own process keeps a ledger of them and does all the judging.
"""
