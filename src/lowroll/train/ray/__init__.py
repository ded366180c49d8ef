"""Training on Ray, with trainer ranks and engine replicas as actors."""
