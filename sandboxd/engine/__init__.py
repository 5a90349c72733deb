"""All policy for one host. `wiring` builds the parts, and `engine` serves `Sandboxes` from them."""
