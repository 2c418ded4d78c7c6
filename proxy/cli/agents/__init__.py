"""How `run` leads each agent that it knows through the proxy, with no file of the user's changed."""
