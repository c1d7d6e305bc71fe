"""The public calls: their arguments, the prepared call, and its shells for autograd and tracing."""
