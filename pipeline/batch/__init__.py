"""`headrace batch`: runs a file of requests and writes a file of replies. An interrupted run can be resumed."""
