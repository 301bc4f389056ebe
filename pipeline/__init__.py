"""What joins the stages: settings, the broker, worker loops, the supervisor and the clients."""
