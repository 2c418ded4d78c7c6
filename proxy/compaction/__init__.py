"""When to compact, what stays, and how a checkpoint is made. The store and the model are ports."""
