"""Method comparison, replay, speed, sweeps and the demo."""
