"""What `dlbridge bench` runs."""
