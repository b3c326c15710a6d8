"""Turns layers into GPU programs: problem (operands), configuration (tiles), source, cubin (nvrtc), launches."""
