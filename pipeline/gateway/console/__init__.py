"""The console: its static files, and the routes for requests and the status that it is built on."""
