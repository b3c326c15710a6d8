"""What measures and describes a model or the machine: `bench`, `inspect`, `doctor` and `--tune`."""
