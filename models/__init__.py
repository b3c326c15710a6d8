"""The benchmark networks, and one small trained example."""
