"""The store of immutable releases, and their manifests."""
