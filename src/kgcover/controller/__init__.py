"""The control loop: read the state, plan, and execute."""
