"""Turns layers into GPU programs: a schedule, passes over it, kernels' sources, cubins (nvrtc), launches."""
