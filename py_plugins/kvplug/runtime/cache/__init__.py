"""Managing the KV cache and the recurrent states, and reusing their prefixes."""
