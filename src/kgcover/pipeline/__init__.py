"""The DVC pipeline: the stages of dvc.yaml and the runner that executes them."""
