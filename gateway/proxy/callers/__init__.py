"""The ways to find out who sent a request, behind one interface."""
