"""Binding a call, finding its plan, and replaying it."""
