"""From Python to graphs: op definitions, stand-ins, `fuse` and gradients."""
