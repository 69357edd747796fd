"""The Hugging Face Hub.

huggingface_hub parses names and errors, builds URLs, finds the token and locks the cache. It sends
no request for a model: all its calls share one process-wide client, which a load could not put
behind its guard, its deadline or its retries without changing it for the whole program.
"""
