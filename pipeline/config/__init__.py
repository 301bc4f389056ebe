"""What an operator sets: flags, plugins, and the deployment's record in the broker."""
