"""/v1/batches: the routes, and the work that gateways share."""
