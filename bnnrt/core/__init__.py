"""What every part may import, and which imports no other part."""
