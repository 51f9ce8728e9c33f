"""The one way in: options, requests and events, and the `Model` that turns the ones into the others."""
